"""The metadata of packed episodes: all that they have beside their steps, such as ids, spaces, infos and labels."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np

from lookback.episodes import fields
from lookback.episodes.episode import ID_BYTES
from lookback.episodes.selection import OwnEpisodes
from lookback.episodes.single import AGENT_ATTRIBUTES, SingleAgentEpisode
from lookback.items.labels import values_in
from lookback.items.values import Array, copy_value, object_array
from lookback.packed.label_columns import LabelColumns

NEW_ID = np.dtype(f"S{2 * ID_BYTES}")
SPACES = ("observation_space", "action_space")
DEFAULTS: dict[str, Any] = {
    "id": None,
    **dict.fromkeys((*AGENT_ATTRIBUTES, *SPACES)),
    "in_team": False,  # It is an agent's own, from a multi-agent episode.
    "is_reset": True,
    "env_index": -1,  # That entry of `custom_data`,
    "custom_data": None,  # and the others.
    "infos": None,  # A list, unless all are empty.
    "extras": None,  # Their names, if it has no items and other extras than the rest.
    "start_time": 0.0,
    "last_step_time": math.nan,
}
_LONGEST_COMPACT_TEXT = 80


class Metadata:
    """A column for each of `DEFAULTS` that some episode differs from. Nothing changes a column, or what it holds."""

    def __init__(self, count: int, columns: dict[str, Array]) -> None:
        self.count = count
        self.columns = columns

    def column(self, name: str) -> Array | None:
        return self.columns.get(name)

    def values(self, name: str) -> list[Any]:
        column = self.column(name)
        return [DEFAULTS[name]] * self.count if column is None else expanded(column)

    def infos_of(self, index: int) -> list[Any] | None:
        """The infos of one episode, to read and not to change."""
        column = self.column("infos")
        return None if column is None else column[index]

    def custom_data(self) -> Sequence[Mapping[Any, Any]]:
        """That of each episode, to read and not to change."""
        return self.as_columns.custom_data

    @cached_property
    def as_columns(self) -> LabelColumns:
        """The entries of the episodes' `custom_data`, which users know as labels."""
        pairs = zip(self.values("env_index"), self.values("custom_data"), strict=True)
        return LabelColumns([({"env_index": index} if index >= 0 else {}) | (own or {}) for index, own in pairs])

    def values_with(self, name: Any, column: Any) -> dict[str, list[Any]]:
        """The values of `env_index` and `custom_data` once a user's label is set to a column. None removes it."""
        values = values_in(column, self.count, f"labels[{name!r}]", "episode")
        custom_data = [{**own, name: value} for own, value in zip(self.custom_data(), values, strict=True)]
        for own in custom_data:
            if own[name] is None:
                del own[name]
        return _split_custom_data(custom_data)

    def with_values(self, values: dict[str, list[Any]]) -> Metadata:
        """This metadata, which is in memory, with other values for some names."""
        others = {name: own for name, own in self.columns.items() if name not in values}
        return Metadata(self.count, others | metadata_from({"id": [None] * self.count, **values}).columns)

    def chosen(self, indices: Array) -> Metadata:
        return Metadata(len(indices), {name: column[indices] for name, column in self.columns.items()})

    def check_whole(self) -> None:
        """Raise a `CorruptFileError` if these episodes lie in files, and any of them fails its checksum."""

    def in_memory(self) -> Metadata:
        """Metadata that has all its `columns` at hand. It is for a copy of whole episodes, so it checks those."""
        return self

    def detached(self) -> Metadata:
        """As `in_memory`, but the infos may be left to be read later. Nothing that follows waits for a dataset."""
        return self.in_memory()


class LazyMetadata(Metadata):
    """Metadata whose column of infos is made when it is first used.

    Args:
        infos_of: Gives the infos of the episode with some index.
        indices: That index for each of these episodes.
    """

    def __init__(self, others: Metadata, infos_of: Callable[[int], list[Any] | None], indices: Array) -> None:
        self.count = others.count
        self._others = others
        self._infos_of = infos_of
        self._indices = indices

    @cached_property
    def columns(self) -> dict[str, Array]:  # type: ignore[override]
        return self._others.columns | {"infos": object_array(list(map(self._infos_of, self._indices.tolist())))}

    def column(self, name: str) -> Array | None:
        return self.columns[name] if name == "infos" else self._others.column(name)

    def infos_of(self, index: int) -> list[Any] | None:
        return self._infos_of(int(self._indices[index]))

    def chosen(self, indices: Array) -> Metadata:
        return LazyMetadata(self._others.chosen(indices), self._infos_of, self._indices[indices])

    def in_memory(self) -> Metadata:
        return Metadata(self.count, self.columns)  # A copy must not keep the infos of all other episodes alive.

    def detached(self) -> Metadata:
        return self


def metadata_of(own: OwnEpisodes, extras: list[Any]) -> Metadata:
    """Copies of what these episodes have, when they are packed with those extras."""
    episodes, names = own.episodes, set(extras)
    return metadata_from(
        {
            "id": [episode.id_ for episode in episodes],
            **{
                name: [getattr(episode, name) for episode in episodes]
                for name in (*AGENT_ATTRIBUTES, *SPACES, "is_reset")
            },
            "in_team": own.in_team,
            **_split_custom_data(own.custom_data()),
            "infos": [infos_if_any(e.infos._store.entries()) for e in episodes],  # type: ignore[union-attr]
            "extras": [None if (keys := e.extra_model_outputs.keys()) == names else tuple(keys) for e in episodes],
            "start_time": [episode._start_time for episode in episodes],
            "last_step_time": [math.nan if e._last_step_time is None else e._last_step_time for e in episodes],
        }
    )


def metadata_from(values: dict[str, list[Any]]) -> Metadata:
    """The metadata with these values: a list for each of some names, `id` among them."""
    differing = {name: own for name, own in values.items() if not all(is_default(name, value) for value in own)}
    return Metadata(len(values["id"]), {name: compact(own) for name, own in differing.items()})


def joined_metadata(parts: list[Metadata]) -> Metadata:
    columns = {}
    for name in {name: None for part in parts for name in part.columns}:
        own = [part.columns[name] if name in part.columns else compact(part.values(name)) for part in parts]
        is_alike = len({column.dtype.kind for column in own}) == 1
        columns[name] = np.concatenate(own if is_alike else [object_array(expanded(column)) for column in own])
    return Metadata(sum(part.count for part in parts), columns)


def with_metadata(episode: SingleAgentEpisode, values: dict[str, Any]) -> SingleAgentEpisode:
    """An episode that has just been unpacked, with all its metadata but the id and the infos."""
    if not values["is_reset"]:
        episode, whole = episode._blank(), episode
        episode.id_, episode.is_terminated, episode.is_truncated = whole.id_, whole.is_terminated, whole.is_truncated
        episode.last_obs_unknown = whole.last_obs_unknown
        episode.t = episode.t_started = whole.t
    if values["extras"] is not None:
        episode.extra_model_outputs = fields.new_extras(values["extras"], True)
    for name in (*AGENT_ATTRIBUTES, *SPACES):
        setattr(episode, name, values[name])
    episode.custom_data.update(copy_value(values["custom_data"] or {}))
    if values["env_index"] >= 0:
        episode.custom_data["env_index"] = values["env_index"]
    last = values["last_step_time"]
    episode._start_time, episode._last_step_time = values["start_time"], None if math.isnan(last) else last
    return episode


def compact(values: list[Any]) -> Array:
    """A column that has no Python object for each value, if they are all numbers or short texts of one kind."""
    kinds = set(map(type, values))
    if kinds in ({bool}, {float}) or (kinds == {int} and max(map(abs, values)) < 1 << 63):
        return np.array(values)
    if kinds == {str} and all(v.isascii() and len(v) <= _LONGEST_COMPACT_TEXT and "\0" not in v for v in values):
        return np.array(values, bytes)
    return object_array(values)


def expanded(column: Array) -> list[Any]:
    """The values that `compact` was given."""
    return (column.astype(str) if column.dtype.kind == "S" else column).tolist()  # type: ignore[no-any-return]


def shared(value: Any, count: int) -> Array:
    """A column with the same object for all."""
    return object_array([value]).repeat(count)


def new_ids(count: int) -> Array:
    """Ids like those of `new_id`, at one system call for all."""
    return np.frombuffer(os.urandom(ID_BYTES * count).hex().encode(), NEW_ID)


def infos_if_any(infos: list[Any]) -> list[Any] | None:
    is_empty = all(map(is_, infos, repeat(fields.NO_INFO))) or all(type(info) is dict and not info for info in infos)
    return None if is_empty else infos


def is_default(name: str, value: Any) -> bool:
    """The only label that can be NaN has that as its default."""
    default = DEFAULTS[name]
    return value is default or (default is not None and (value == default or value != value))


def custom_data_columns(custom_data: Sequence[Mapping[Any, Any]]) -> dict[str, Array]:
    """The columns of `Metadata` for episodes with a copy of these dicts."""
    return metadata_from({"id": [None] * len(custom_data), **_split_custom_data(custom_data)}).columns


def _split_custom_data(custom_data: Sequence[Mapping[Any, Any]]) -> dict[str, list[Any]]:
    """The values of `env_index` and `custom_data` for episodes with these dicts."""
    indices = [max(index, -1) if type(index := own.get("env_index")) is int else -1 for own in custom_data]
    pairs = zip(custom_data, indices, strict=True)
    rests = [{key: value for key, value in own.items() if key != "env_index" or index < 0} for own, index in pairs]
    return {"env_index": indices, "custom_data": [copy_value(rest) if rest else None for rest in rests]}
