"""Episodes as a LeRobot dataset, written through LeRobot's own API. `lookback.read` goes the other way."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer, optional_module, shown, warn
from lookback.batches.columns import blocks_of
from lookback.episodes.selection import AnyEpisodes
from lookback.files.replacement import new_folder
from lookback.items.layout import Layout
from lookback.items.paths import dotted
from lookback.items.steps import extra_names
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents, contents_of
from lookback.storage.video import is_image
from lookback.text import printable

__all__ = ["to_lerobot"]

_COUNTED_BY_LEROBOT = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_NAMES = {"obs": "observation", "reward": "next.reward"}
_ENDS = ("next.done", "next.terminated", "next.truncated")
_LEAST_SIDE_OF_VIDEO = 64


class _Feature(NamedTuple):
    """One of LeRobot's features, and the leaf of a field that it holds."""

    key: Any
    leaf: int
    described: dict[str, Any]


def to_lerobot(
    episodes: AnyEpisodes, folder: str | os.PathLike[str], *, fps: int | None = None, task: str | None = None
) -> None:
    """Write episodes as a LeRobot dataset in a new or empty folder, whole or not at all.

    The leaves of observations become `observation.*`, or `observation.state` if they do not nest. Cameras become
    video. Rewards and flags are `next.reward`, `next.done`, `next.terminated` and `next.truncated`, and extras keep
    their names. LeRobot has no place for last observations, infos and other labels, so a warning names those.

    Args:
        fps: The steps per second. By default, the label `fps`, which all episodes must share.
        task: What the episodes are to do, in words. By default, the extra `task`, or else each one's label.
    """
    contents = episodes._current().detached() if isinstance(episodes, EpisodeCollection) else contents_of(episodes)
    chosen = np.flatnonzero(contents.steps.chunks.lengths).tolist()
    if not chosen:
        raise ValueError("expected episodes with steps to write, found none")
    labels = [contents.metadata.custom_data()[at] for at in chosen]
    fps = _checked_fps(fps, labels)
    features, lost = _features_of(contents, may_have_tasks=task is None)
    tasks = [""] * len(chosen) if "task" in features else _checked_tasks(task, labels)
    module = optional_module("lerobot.datasets.lerobot_dataset", "lerobot[dataset]", "lerobot")
    described = {name: own.described for name, own in features.items() if name != "task"}
    described |= {name: {"dtype": "bool", "shape": (1,), "names": None} for name in _ENDS}
    with new_folder(folder) as temporary:
        options = {"root": temporary, "streaming_encoding": True, "encoder_drop_on_full": False}
        dataset = module.LeRobotDataset.create("local/episodes", fps, described, **options)
        try:
            for at, own_task in zip(chosen, tasks, strict=True):
                for frame in _frames_of(contents, at, features):
                    dataset.add_frame({"task": own_task} | frame)
                dataset.save_episode()
        finally:
            dataset.finalize()
    lost += [
        f"the label {name!r}" for name in contents.metadata.as_columns.names if name not in ("task", "fps", "env_index")
    ]
    lost += ["last observations"] * (not contents.steps.chunks.last_obs_unknown[chosen].all())
    lost += ["infos"] * any(contents.metadata.infos_of(at) for at in chosen)
    lost += ["episodes with no steps"] * (len(chosen) < contents.metadata.count)
    if lost:
        warn(f"left out, as LeRobot has no place for it: {', '.join(lost)}")


def _checked_fps(fps: Any, labels: list[Any]) -> int:
    if fps is None:
        found = {repr(own.get("fps")): own.get("fps") for own in labels}
        if len(found) > 1 or "None" in found:
            raise ValueError(
                printable(f"fps: expected it as an argument, or as one label of all episodes; found {', '.join(found)}")
            )
        (fps,) = found.values()
    return integer(int(fps) if isinstance(fps, float) and fps.is_integer() else fps, "fps", 1)


def _checked_tasks(task: Any, labels: list[Any]) -> list[str]:
    tasks = [own.get("task") if task is None else task for own in labels]
    for own in (own for own in tasks if not isinstance(own, str)):
        raise ValueError(f"task: expected text, as an argument or as a label of each episode; found {shown(own)}")
    return tasks


def _features_of(contents: Contents, may_have_tasks: bool) -> tuple[dict[str, _Feature], list[str]]:
    """The features by LeRobot's names, and the names of the extras that it cannot hold."""
    steps, features, lost = contents.steps, dict[str, _Feature](), []
    for key in ["obs", "action", "reward", *extra_names(steps.columns)]:
        store = steps.columns[key]
        for index, path in enumerate(store.layout.paths):
            described = _described(store.layout, index, store.take_leaf(index, steps.rows_of(np.zeros(1, np.int64)))[0])
            name = dotted(_NAMES.get(key, key), path)
            if name == "observation":
                name += ".image" if is_image(store.layout.leaves[index]) else ".state"
            is_task = may_have_tasks and described is not None and described["dtype"] == "string"
            is_taken = name in (*features, *_ENDS, *_COUNTED_BY_LEROBOT) or (name == "task" and not is_task)
            if described is not None and "/" not in name and not is_taken:
                features[name] = _Feature(key, index, described)
            elif key in ("obs", "action", "reward"):
                raise ValueError(
                    printable(
                        f"{dotted(key, path)}: expected numbers of one shape, an image or text, under a name with no "
                    )
                    + "slash, as LeRobot needs"
                )
            else:
                lost.append(f"the extra {name!r}")
    return features, lost


def _described(layout: Layout, index: int, first: Any) -> dict[str, Any] | None:
    leaf = layout.leaves[index]
    if is_image(leaf):  # Its encoder needs even sides that are not too short.
        is_video = all(side >= _LEAST_SIDE_OF_VIDEO and not side % 2 for side in leaf.shape[:2])
        return {
            "dtype": "video" if is_video else "image",
            "shape": leaf.shape,
            "names": ["height", "width", "channels"],
        }
    if leaf.dtype.kind in "biuf" and len(leaf.shape) <= 5 and all(leaf.shape):
        return {"dtype": leaf.dtype.name, "shape": leaf.shape or (1,), "names": None}
    return {"dtype": "string", "shape": (1,), "names": None} if isinstance(first, str) else None


def _frames_of(contents: Contents, episode: int, features: dict[str, _Feature]) -> Iterator[dict[str, Any]]:
    """The steps of one episode, as `add_frame` takes them. They are read a few megabytes at a time."""
    steps = contents.steps
    rows, truncated = range(steps.starts[episode], steps.stops[episode]), steps.chunks.truncated[episode]
    terminated = steps.chunks.terminated[episode]
    for block in blocks_of(rows, steps.columns["obs"].layout.leaves):
        columns = {name: steps.columns[own.key].take_leaf(own.leaf, np.array(block)) for name, own in features.items()}
        for at, row in enumerate(block):
            frame = {
                name: column[at] if column.dtype.kind == "O" else np.array(column[at], column.dtype.name, ndmin=1)
                for name, column in columns.items()
            }
            is_last = row == rows[-1]
            flags = [is_last and flag for flag in (terminated or truncated, terminated, truncated)]
            yield frame | {name: np.array([flag], bool) for name, flag in zip(_ENDS, flags, strict=True)}
