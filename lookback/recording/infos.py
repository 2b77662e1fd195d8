"""The infos of recorded calls. They are kept as they come, and become a dict per step only when someone reads them.

A vector env's infos come packed: as one dict of arrays, with a mask `_key` beside each `key`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.episodes.fields import NO_INFO
from lookback.items.accessors import BUILTIN_TYPES
from lookback.items.trees import map_together
from lookback.items.values import Array, as_numbers, copy_value, object_array
from lookback.packed.labels import Labels
from lookback.recording.settings import entry_of
from lookback.storage.fields import FieldStores
from lookback.storage.objects import ObjectList

FINAL_KEYS = frozenset({"final_obs", "_final_obs", "final_info", "_final_info"})
_STATISTICS = frozenset("rlt")  # The keys in the entry that Gymnasium's `RecordEpisodeStatistics` adds.
_OBJECT = np.dtype(object)


class InfoLog:
    """The infos of some calls. The info at place p of a call has the id of that call plus p; the first ids mean none.

    An entry that no row names does no harm, so adding one is no change.
    """

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._calls: dict[int, CallInfos] = {}  # By id, divided by `num_envs`.
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, infos: Any, count: int) -> int:
        """Keep the infos of so many envs, packed or as a list, which nobody else may change. It gives the first id."""
        self._count = number = self._count + 1
        self._calls[number] = CallInfos(infos, count)
        return number * self._num_envs

    def add_each(self, infos: list[Any]) -> Array:
        """The ids of any number of infos."""
        ids = np.zeros(len(infos), np.int64)
        for start in range(0, len(infos), self._num_envs):
            own = infos[start : start + self._num_envs]
            if not all(type(info) is dict and not info for info in own):
                ids[start : start + len(own)] = self.add(own, len(own)) + np.arange(len(own))
        return ids

    def infos(self, ids: Array) -> list[Any]:
        """The infos with these ids, as an episode stores them."""
        numbers, places = np.divmod(ids, self._num_envs)
        pairs = zip(numbers.tolist(), places.tolist(), strict=True)
        return [self._calls[number].of(place) if number else NO_INFO for number, place in pairs]

    def only(self, ids: Array) -> InfoLog:
        """A log without the calls that none of these ids names."""
        result = self.copy()
        numbers = np.unique(ids // self._num_envs).tolist()
        result._calls = {number: self._calls[number] for number in numbers if number}
        return result

    def copy(self) -> InfoLog:
        result = InfoLog(self._num_envs)
        result._calls, result._count = self._calls.copy(), self._count
        return result


class CallInfos:
    """The infos that one call gave for some envs."""

    __slots__ = ("_count", "_infos")

    def __init__(self, infos: Any, count: int) -> None:
        self._infos = infos  # Packed, until someone reads one, and from then on a list.
        self._count = count

    def of(self, place: int) -> Any:
        infos = self._infos
        if not isinstance(infos, list):
            self._infos = infos = _unpacked(infos, self._count)
        info = infos[place]
        return NO_INFO if type(info) is dict and not info else info

    def __deepcopy__(self, memo: dict[int, Any]) -> CallInfos:
        return self  # Its values never change, and may be a simulator's handles.


class LazyInfos(ObjectList):
    """The store of a drained episode's infos. It looks them up in the log when they are first used."""

    __slots__ = ("_source",)

    def __init__(self, log: InfoLog, ids: Array) -> None:
        self._source: tuple[InfoLog, Array] | None = log, ids
        self.size = len(ids)
        self.are_infos = True

    def __getattr__(self, name: str) -> Any:
        if name != "_entries":
            raise AttributeError(name)
        if (source := self._source) is not None:
            self._entries, self._source = source[0].infos(source[1]), None
        return self._entries


class LazyLabels(Labels):
    """The labels of a packed drain. The column of infos is made when it is first used.

    Args:
        infos_of: Gives the infos of the drained episode with some index.
        indices: That index for each of these episodes.
    """

    def __init__(self, others: Labels, infos_of: Callable[[int], list[Any]], indices: Array) -> None:
        self.count = others.count
        self._others = others
        self._infos_of = infos_of
        self._indices = indices

    @cached_property
    def columns(self) -> dict[str, Array]:  # type: ignore[override]
        return self._others.columns | {"infos": object_array(list(map(self._infos_of, self._indices.tolist())))}

    def column(self, name: str) -> Array | None:
        return self.columns[name] if name == "infos" else self._others.column(name)

    def chosen(self, indices: Array) -> Labels:
        return LazyLabels(self._others.chosen(indices), self._infos_of, self._indices[indices])

    def in_memory(self) -> Labels:
        return Labels(self.count, self.columns)  # A copy must not keep the infos of all other episodes alive.


def checked(infos: Any, count: int) -> Any:
    """The infos of so many envs: packed, or as a list with a dict for each."""
    if infos is None or isinstance(infos, Mapping):
        return infos or {}
    if not isinstance(infos, (list, tuple)) or len(infos) != count or not all(isinstance(i, Mapping) for i in infos):
        raise TypeError(f"info: expected a dict of arrays, or a list of {count} dicts; found {shown(infos)}")
    return list(infos)


def copied(infos: Any) -> Any:
    """A copy of the infos of some envs, packed or as a list. Objects in them may be a simulator's, and are kept."""
    if isinstance(infos, list):
        return list(map(copied, infos))
    return {
        key: value.copy() if type(value) is np.ndarray and value.dtype is not _OBJECT else copy_value(value, True)
        for key, value in infos.items()
    }


def without(infos: Any, statistics: Container[Any]) -> Any:
    """The infos of a same-step reset, packed or as a list, less all that is of the episodes that ended."""
    if isinstance(infos, list):
        return [without(info, statistics) for info in infos]
    return {key: value for key, value in infos.items() if key not in FINAL_KEYS and key not in statistics}


def statistics_in(infos: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries that `RecordEpisodeStatistics` puts beside `final_info`, though they are of the old episode."""
    keys = [key for key, value in infos.items() if type(value) is dict and value.keys() >= _STATISTICS]
    return {own: infos[own] for key in keys for own in (key, f"_{key}") if own in infos}


def packed(info: Any) -> Mapping[str, Any]:
    """Infos in the usual form, if a wrapper such as `DictInfoToList` has made a list of them."""
    if not isinstance(info, list):
        return info  # type: ignore[no-any-return]
    result: dict[str, Any] = {}
    for key in {key: None for one in info for key in one}:
        result[f"_{key}"] = np.array([key in one for one in info])
        present = next(one[key] for one in info if key in one)
        values = [one.get(key, {} if isinstance(present, dict) else present) for one in info]
        nested = isinstance(present, dict) and key != "final_obs"
        result[key] = packed(values) if nested else values
    return result


def info_fields(
    names: tuple[str, ...], info: Mapping[str, Any], running: Array, finals: Array | None, staged: FieldStores
) -> dict[str, Any]:
    """The entries of packed infos that are recorded as fields, each with a row per env.

    Only the envs in the mask `running` need to have them. The envs in the mask `finals` have theirs in `final_info`.
    """
    if not running.any():  # Every env is resetting, so the row is never read.
        layouts = {name: staged.stores[name].layout for name in names}
        return {name: layout.build(layout.allocate(len(running))) for name, layout in layouts.items()}
    if finals is None or "final_info" not in info:  # Without one, the step's own info is all there is.
        return {name: _values_of(info, name, running) for name in names}
    values = {name: _values_of(info["final_info"], name, finals) for name in names}
    if finals.all():
        return values
    others = {name: _values_of(info, name, ~finals) for name in names}
    return dict(map_together(lambda both: _merged(finals, *both), [values, others]))


def _values_of(info: Mapping[str, Any], name: str, needed: Array) -> Any:
    """The entry `name` with a row per env. The envs in the mask `needed` must have given it."""
    values, mask = entry_of(info, name), info.get(f"_{name}")
    if mask is not None and (missing := np.flatnonzero(needed & ~np.asarray(mask))).size:
        raise ValueError(f"info_fields: expected {name!r} in the info of every step, found none in env {missing[0]}")
    if isinstance(values, dict):
        return {key: _values_of(values, key, needed) for key in values if not (key[:1] == "_" and key[1:] in values)}
    if isinstance(values, np.ndarray) and values.dtype == object:  # Gymnasium packs lists and np.bool_ as objects.
        present = values[needed.argmax()]
        values = [value if is_needed else present for value, is_needed in zip(values, needed, strict=True)]
    numbers = as_numbers(values)
    return values if numbers is None else numbers


def _merged(mask: Array, chosen: Any, others: Any) -> Any:
    """The rows of `chosen` where the mask is true, and of `others` elsewhere."""
    if isinstance(chosen, np.ndarray) and isinstance(others, np.ndarray) and chosen.shape == others.shape:
        return np.where(mask.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, others)
    return [a if take else b for take, a, b in zip(mask, chosen, others, strict=True)]


def _unpacked(info: Mapping[Any, Any], count: int) -> list[dict[Any, Any]]:
    by_env: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, values in info.items():
        if isinstance(key, str) and key[:1] == "_" and key[1:] in info and _is_mask(values):
            continue
        if isinstance(values, dict):
            values = _unpacked(values, count)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (count,):
            if values.ndim > 1:
                values = [row.copy() for row in values]  # A view would keep every env's values alive.
            elif values.dtype in BUILTIN_TYPES:
                values = values.tolist()
        elif not (isinstance(values, (list, tuple)) and len(values) == count):
            values = [values] * count
        mask = info.get(f"_{key}")
        for env in np.flatnonzero(mask).tolist() if _is_mask(mask) else range(count):  # type: ignore[arg-type]
            by_env[env][key] = values[env]
    return by_env


def _is_mask(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == bool
