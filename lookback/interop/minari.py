"""Episodes to and from Minari's offline datasets."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from lookback.arguments import optional_module, shown, warn
from lookback.episodes.selection import episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.layout import layout_of_space
from lookback.items.spaces import Space, space_at
from lookback.items.values import Array, as_numbers
from lookback.recording.vector.infos import VectorInfo

__all__ = ["from_minari", "to_minari"]

_EXTRAS = "lookback_extras"


def to_minari(episodes: Any, dataset_id: str, **metadata: Any) -> Any:
    """Write single-agent episodes as a local Minari dataset, and return it. `metadata` goes to Minari as it is.

    Observations, actions, rewards and flags stay exact. Chunks of one episode are joined, and an unfinished episode
    has neither flag. Extras and ragged infos are kept in Minari's infos; what cannot be is named in a warning.
    """
    minari, joined = _minari(), _joined(episodes)
    for name in ("observation_space", "action_space"):
        given = metadata.get(name) or getattr(joined[0], name) or getattr(metadata.get("env"), name, None)
        metadata[name] = _checked_space(given, name)
    lost: dict[str, None] = {}
    buffers = [_episode_buffer(minari, number, episode, metadata, lost) for number, episode in enumerate(joined)]
    if lost:
        warn(f"Minari cannot hold these, so they are left out: {', '.join(lost)}")
    return minari.create_dataset_from_buffers(dataset_id, buffers, **{"jpeg_encoding": False, **metadata})


def from_minari(dataset: Any) -> list[SingleAgentEpisode]:
    """The episodes of a Minari dataset, or of the local one with this id, finalized. Nothing is downloaded."""
    minari = _minari()
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset, download=False)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"expected a Minari dataset or its id, found {shown(dataset)}")
    return [_episode(dataset, data) for data in dataset.iterate_episodes()]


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
        if episode.id_ in latest and latest[episode.id_].t == episode.t_started:
            latest[episode.id_].concat_episode(episode)
        else:
            latest[episode.id_] = episode.fork().finalize()
            whole.append(latest[episode.id_])
    if not any(map(len, whole)):
        raise ValueError("expected episodes with steps, found none")
    return [episode for episode in whole if len(episode)]


def _checked_space(space: Space | None, name: str) -> Space:
    if space is None:
        raise ValueError(f"Minari needs the {name}, and the episodes have none; pass {name}=")
    layout = layout_of_space(space)
    for path, leaf in zip(layout.paths, layout.leaves, strict=True):
        part = space_at(space, path)
        if leaf.dtype.kind == "O" and not isinstance(part, spaces.Text):
            raise ValueError(f"{name}: Minari has no {type(part).__name__} spaces, found {part}")
    return space


def _episode_buffer(minari: Any, number: int, episode: SingleAgentEpisode, given: Any, lost: dict[str, None]) -> Any:
    def field(name: str, batch: Any) -> Any:
        """With the structure and shapes of its space."""
        layout = layout_of_space(given[f"{name}_space"])
        leaves = layout.split_batch(batch, f"{name}s")
        return layout.build([leaf.tolist() if leaf.dtype.kind == "O" else leaf for leaf in leaves])

    steps = len(episode)
    infos = _packed(episode.get_infos(), "infos", lost)
    if extras := _packed([{}, *_extra_rows(episode)], "extras", lost):
        infos[_EXTRAS] = extras
    if episode.t_started:
        lost["the step at which a chunk starts, and its lookback"] = None
    is_last = np.arange(steps) == steps - 1
    return minari.data_collector.EpisodeBuffer(
        id=number,
        observations=field("observation", episode.get_observations()),
        actions=field("action", episode.get_actions()),
        rewards=episode.get_rewards(),
        terminations=is_last & episode.is_terminated,
        truncations=is_last & episode.is_truncated,
        infos=infos,
    )


def _extra_rows(episode: SingleAgentEpisode) -> list[dict[Any, Any]]:
    extras = episode.extra_model_outputs
    return [dict(zip(extras, row, strict=True)) for row in zip(*extras.values(), strict=True)]


def _packed(infos: list[Any], where: str, lost: dict[str, None]) -> dict[str, Any]:
    """An array per key, as vector envs pack infos: a key that some steps lack has zeros there, and a mask `_key`."""
    if not all(isinstance(info, dict) for info in infos):
        lost[where] = None
        return {}
    result: dict[str, Any] = {}
    for key in {key: None for info in infos for key in info}:
        present, place = [info[key] for info in infos if key in info], f"{where}[{key!r}]"
        mask = np.array([key in info for info in infos])
        column: Any = None
        if isinstance(key, str) and "/" not in key and key not in ("", "."):
            if all(isinstance(value, dict) for value in present):
                column = _packed([info.get(key, {}) for info in infos], place, lost) or None
            else:
                column = _column(present, mask)
        if column is None:
            lost[place] = None
        else:
            result |= {key: column} if mask.all() else {key: column, f"_{key}": mask}
    return result


def _column(present: list[Any], mask: Array) -> Array | None:
    numbers = None if any(isinstance(value, (tuple, list)) for value in present) else as_numbers(present)
    if numbers is None or numbers.dtype.kind == "O":
        return None
    column = np.zeros((len(mask), *numbers.shape[1:]), numbers.dtype)
    column[mask] = numbers
    return column


def _episode(dataset: Any, data: Any) -> SingleAgentEpisode:
    steps, infos = len(data.rewards), dict(data.infos or {})
    if (ends := np.flatnonzero(np.logical_or(data.terminations, data.truncations)[:-1])).size:
        raise ValueError(
            f"episode {data.id} of {dataset.id}: expected a flag on its last step only, found one on {ends[0]}"
        )
    extras = VectorInfo(infos.pop(_EXTRAS, {}), steps + 1)
    rows = [extras.of(step) for step in range(1, steps + 1)]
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
    """Some datasets have an info for each step, and none for the reset."""
    first: Any = infos
    while isinstance(first, dict) and first:
        first = next(iter(first.values()))
    count = steps if hasattr(first, "__len__") and len(first) == steps else steps + 1
    unpacked = VectorInfo(infos, count)
    return [{}] * (steps + 1 - count) + [unpacked.of(index) for index in range(count)]
