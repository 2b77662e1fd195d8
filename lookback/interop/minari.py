"""Episodes to and from Minari's offline datasets."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from lookback.arguments import is_integer, optional_module, shown, warn
from lookback.episodes.selection import AnyEpisodes, episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.interop._minari_infos import Lost, columns_of, infos_of, is_name, nested, stored_form
from lookback.items.accessors import Leaf
from lookback.items.layout import Layout, layout_of_space
from lookback.items.spaces import Space, space_at
from lookback.items.values import numbers_in
from lookback.text import printable

__all__ = ["from_minari", "to_minari"]

_EXTRAS = "lookback_extras"
_IS_FLAT = "lookback_flat_infos"  # In a dataset's metadata: a slash in the key of an info stands for a level.


def to_minari(episodes: AnyEpisodes, dataset_id: str, **metadata: Any) -> Any:
    """Write single-agent episodes as a local Minari dataset, and return it. `metadata` goes to Minari as it is.

    Observations, actions, rewards and flags stay exact. Chunks of one episode are joined, and an unfinished episode
    has neither flag. Extras and ragged infos are kept in Minari's infos, and so are the "seed" and "options" of
    `custom_data` in its metadata; what cannot be is named in a warning.
    """
    minari, joined = _minari(), _joined(episodes)
    is_flat = metadata.get("data_format") not in (None, "hdf5")
    for name in ("observation_space", "action_space"):
        given = metadata.get(name) or getattr(joined[0], name) or getattr(metadata.get("env"), name, None)
        metadata[name] = _checked_space(given, name, is_flat)
    lost: Lost = {}
    # The Arrow formats need the same columns in every episode.
    infos = _infos(joined, is_flat, lost) if is_flat else [_infos([episode], is_flat, lost)[0] for episode in joined]
    buffers = [
        minari.data_collector.EpisodeBuffer(id=number, infos=infos[number], **_steps(episode, metadata, is_flat, lost))
        for number, episode in enumerate(joined)
    ]
    if lost:
        warn(f"Minari cannot hold these, so they are left out: {', '.join(lost)}")
    return _created(minari, dataset_id, buffers, {"jpeg_encoding": False, **metadata}, is_flat)


def from_minari(dataset: Any) -> list[SingleAgentEpisode]:
    """The episodes of a Minari dataset, or of the local one with this id, finalized. Nothing is downloaded.

    The seed and options of an episode's reset, where the dataset has them, are in its `custom_data`.
    """
    return list(episodes_in(opened(dataset)))


def opened(dataset: Any) -> Any:
    minari = _minari()
    if isinstance(dataset, str):
        if not minari.storage.get_dataset_path(dataset).exists():
            raise FileNotFoundError(
                printable(f"found no local Minari dataset {dataset}; `minari download` fetches one")
            )
        dataset = minari.load_dataset(dataset, download=False)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"expected a Minari dataset or its id, found {shown(dataset)}")
    return dataset


def in_folder(folder: str) -> Any:
    return _minari().MinariDataset(os.path.join(folder, "data"))


def episodes_in(dataset: Any) -> Iterator[SingleAgentEpisode]:
    is_flat = dataset.storage.metadata.get(_IS_FLAT, False)
    all_metadata = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
    for data, metadata in zip(dataset.iterate_episodes(), all_metadata, strict=True):
        episode = _episode(dataset, data, nested(data.infos or {}) if is_flat else dict(data.infos or {}))
        episode.custom_data.update({key: metadata[key] for key in ("seed", "options") if metadata.get(key) is not None})
        yield episode


def widest_space(layout: Layout) -> Space:
    """A space of boxes that holds every item with this layout."""

    def box(leaf: Leaf) -> Space:
        if leaf.dtype.kind not in "biuf":
            raise ValueError("Minari needs a space for text; give one to lookback.interop.minari.to_minari")
        whole = np.iinfo(leaf.dtype) if leaf.dtype.kind in "iu" else None
        low, high = (whole.min, whole.max) if whole else (0, 1) if leaf.dtype.kind == "b" else (-np.inf, np.inf)
        return spaces.Box(low, high, leaf.shape, leaf.dtype.type)

    def nested_space(part: Any) -> Space:
        if isinstance(part, dict):
            return spaces.Dict([(key, nested_space(own)) for key, own in part.items()])
        return spaces.Tuple(map(nested_space, part)) if isinstance(part, (tuple, list)) else part

    return nested_space(layout.build([box(leaf) for leaf in layout.leaves]))


def _minari() -> Any:
    return optional_module("minari", "minari[hdf5]")


def _joined(episodes: Any) -> list[SingleAgentEpisode]:
    whole: list[SingleAgentEpisode] = []
    latest: dict[Any, SingleAgentEpisode] = {}
    for episode in episode_list(episodes):
        if not isinstance(episode, SingleAgentEpisode):
            raise TypeError(
                "Minari holds single-agent episodes, found a multi-agent one; pass its agent_episodes' values"
            )
        episode._check_successors_are_true("Minari")
        if episode.id_ in latest and latest[episode.id_].t == episode.t_started:
            latest[episode.id_].concat_episode(episode)
        else:
            latest[episode.id_] = episode.fork().finalize()
            whole.append(latest[episode.id_])
    if not any(map(len, whole)):
        raise ValueError("expected episodes with steps, found none")
    return [episode for episode in whole if len(episode)]


def _checked_space(space: Space | None, name: str, is_flat: bool) -> Space:
    if space is None:
        raise ValueError(f"Minari needs the {name}, and the episodes have none; pass {name}=")
    layout = layout_of_space(space)
    for path, leaf in zip(layout.paths, layout.leaves, strict=True):
        part = space_at(space, path)
        if leaf.dtype.kind == "O" and not isinstance(part, spaces.Text):
            raise ValueError(f"{name}: Minari has no {type(part).__name__} spaces, found {part}")
        for depth, key in enumerate(path):
            is_key = isinstance(space_at(space, path[:depth]), spaces.Dict)
            if is_key and not (isinstance(key, str) if is_flat else is_name(key)):
                raise ValueError(f"{name}: Minari cannot read back the key {key!r} in this format; rename it")
    return space


def _infos(episodes: list[SingleAgentEpisode], is_flat: bool, lost: Lost) -> list[dict[str, Any]]:
    """For each episode, its infos and extras in columns that all of them share."""
    columns = columns_of([info for episode in episodes for info in episode.get_infos()], "infos", lost)
    if extras := columns_of([row for episode in episodes for row in _extra_rows(episode)], "extras", lost):
        columns[_EXTRAS] = extras
    bounds = pairwise(accumulate((len(episode) + 1 for episode in episodes), initial=0))
    return [stored_form(columns, slice(start, stop), is_flat) for start, stop in bounds]


def _extra_rows(episode: SingleAgentEpisode) -> list[dict[Any, Any]]:
    """An episode's extras with a row for each observation. The reset has no extras."""
    extras = episode.extra_model_outputs
    return [{}, *({key: values[step] for key, values in extras.items()} for step in range(len(episode)))]


def _steps(episode: SingleAgentEpisode, given: Any, is_flat: bool, lost: Lost) -> dict[str, Any]:
    """The arguments of Minari's `EpisodeBuffer`, but for the id and the infos."""

    def field(name: str, batch: Any) -> Any:
        """With the structure and shapes of its space."""
        layout = layout_of_space(given[f"{name}_space"])
        leaves = layout.split_batch(batch, f"{name}s")
        return layout.build([leaf.tolist() if leaf.dtype.kind == "O" else leaf for leaf in leaves])

    rewards = episode.get_rewards()
    if is_flat and np.ndim(rewards) != 1:
        raise ValueError(f"rewards: Minari's Arrow formats hold one number per step, found shape {np.shape(rewards)}")
    if episode.t_started:
        lost["the step at which a chunk starts, and its lookback"] = None
    if episode.last_obs_unknown:
        lost["the flag last_obs_unknown of terminated episodes"] = None
    is_last = np.arange(len(episode)) == len(episode) - 1
    seed = episode.custom_data.get("seed")
    return {
        "seed": int(seed) if is_integer(seed) else None,  # type: ignore[arg-type]
        "options": _options(episode.custom_data.get("options"), "options", lost) or None,
        "observations": field("observation", episode.get_observations()),
        "actions": field("action", episode.get_actions()),
        "rewards": rewards,
        "terminations": is_last & episode.is_terminated,
        "truncations": is_last & episode.is_truncated,
    }


def _options(value: Any, where: str, lost: Lost) -> Any:
    """What both HDF5's attributes and JSON can hold of the options of a reset; None for nothing."""
    if isinstance(value, dict) and all(map(is_name, value)):
        kept = {key: _options(entry, f"{where}[{key!r}]", lost) for key, entry in value.items()}
        return {key: entry for key, entry in kept.items() if entry is not None}
    numbers = numbers_in(value)
    if where != "options" and (isinstance(value, str) or (numbers is not None and numbers.dtype.kind in "biuf")):
        return value if numbers is None else numbers.tolist()
    if value is not None or where != "options":
        lost[where] = None
    return None


def _created(minari: Any, dataset_id: str, buffers: list[Any], metadata: dict[str, Any], is_flat: bool) -> Any:
    """The dataset, which has been read back. Minari writes some that it cannot read, and then none is left behind."""
    folder = minari.storage.get_dataset_path(dataset_id)
    was_there = folder.exists()
    try:
        dataset = minari.create_dataset_from_buffers(dataset_id, buffers, **metadata)
        if is_flat:
            dataset.storage.update_metadata({_IS_FLAT: True})
        with _reading_back(dataset_id):
            lengths = [len(data.rewards) for data in dataset.iterate_episodes()]
            if lengths != [len(buffer.rewards) for buffer in buffers]:
                raise ValueError("its episodes have other lengths")
    except BaseException:
        if not was_there:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return dataset


@contextlib.contextmanager
def _reading_back(dataset_id: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"Minari cannot read {dataset_id} back in this format, so it was not kept ({error})"
        ) from error


def _episode(dataset: Any, data: Any, infos: dict[str, Any]) -> SingleAgentEpisode:
    steps = len(data.rewards)
    if (ends := np.flatnonzero(np.logical_or(data.terminations, data.truncations)[:-1])).size:
        raise ValueError(
            f"episode {data.id} of {dataset.id}: expected a flag on its last step only, found one on {ends[0]}"
        )
    rows = infos_of(infos.pop(_EXTRAS, {}), steps + 1)[1:]
    return SingleAgentEpisode(
        f"{dataset.id}/{data.id}",
        observations=_as_batch(data.observations),
        observation_space=dataset.observation_space,
        infos=_info_list(infos, steps),
        actions=_as_batch(data.actions),
        action_space=dataset.action_space,
        rewards=np.asarray(data.rewards),
        terminated=bool(steps and data.terminations[-1]),
        truncated=bool(steps and data.truncations[-1]),
        extra_model_outputs={key: [row[key] for row in rows] for key in (rows[0] if rows else ())},
        len_lookback_buffer=0,
    ).finalize()


def _as_batch(data: Any) -> Any:
    return np.array(data, object) if isinstance(data, list) else data  # Text comes as a list.


def _info_list(infos: dict[str, Any], steps: int) -> list[Any]:
    """An info for each observation. Some datasets have one for each step, and none for the reset."""
    first: Any = infos
    while isinstance(first, dict) and first:
        first = next(iter(first.values()))
    has_none_for_reset = hasattr(first, "__len__") and len(first) == steps
    return [{}, *infos_of(infos, steps)] if has_none_for_reset else infos_of(infos, steps + 1)
