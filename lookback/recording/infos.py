"""The infos of recorded calls. They are kept as they come, and become a dict per step only when someone reads them.

A vector env's infos come packed: as one dict of arrays, with a mask `_key` beside each `key`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import shown
from lookback.episodes.fields import NO_INFO, own_info
from lookback.items import accessors
from lookback.items.accessors import BUILTIN_TYPES, Leaf
from lookback.items.trees import map_together
from lookback.items.values import Array, as_numbers, copy_value
from lookback.recording.settings import entry_of
from lookback.storage.fields import FieldStores
from lookback.storage.objects import ObjectList
from lookback.text import printable

# As Gymnasium names it, as its versions before 1 and ManiSkill do, and as Stable-Baselines3 and SuperSuit do.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
_FINAL_KEYS = frozenset(f"{mask}{key}" for key in (*FINAL_OBS_KEYS, "final_info") for mask in ("", "_"))
_STATISTICS = frozenset("rlt")  # The keys in the entry that Gymnasium's `RecordEpisodeStatistics` adds.
_MOST_SCHEMAS = 64


class InfoSchema(NamedTuple):
    """The keys of some packed infos that are all arrays of numbers, and the dtype and shape of each.

    Such infos are kept as one string of bytes, which costs half of what copies do.
    """

    keys: tuple[str, ...]
    leaves: tuple[Leaf, ...]

    @staticmethod
    def of(infos: Any) -> InfoSchema | None:
        """The schema of some infos; None if they hold anything but arrays of numbers."""
        if type(infos) is not dict:
            return None
        for key, value in infos.items():
            if type(key) is not str or type(value) is not np.ndarray or value.dtype.kind not in "biuf":
                return None
        return InfoSchema(tuple(infos), tuple([Leaf(value.dtype, value.shape) for value in infos.values()]))

    def infos_in(self, data: bytes) -> dict[str, Array]:
        """The packed infos whose arrays have been joined into these bytes."""
        infos, offset = {}, 0
        for key, (dtype, shape, _) in zip(self.keys, self.leaves, strict=True):
            infos[key] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()
            offset += infos[key].nbytes
        return infos


class Packers(dict[tuple[Any, ...], tuple[InfoSchema, Any]]):
    """By a call's number of envs and then its keys, the schema of its infos, and the function that packs such infos.

    That function is None until the schema has come twice in a row, since it takes time to generate.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Packers, ()

    def learn(self, infos: Any, count: int) -> None:
        """Take note of infos that have passed all checks."""
        if (schema := InfoSchema.of(infos)) is not None:
            if len(self) >= _MOST_SCHEMAS:
                self.clear()
            has_come_before = self.get((count, *infos), (None,))[0] == schema
            self[(count, *infos)] = schema, accessors.packer(schema.leaves) if has_come_before else None


class InfoLog:
    """The infos of some calls. The info at place p of a call has the id of that call plus p; the first ids mean none.

    An entry that no row names does no harm, so adding one is no change.

    Attributes:
        _calls: By id divided by `num_envs`, the infos of a call, how many there are, and for bytes their schema.
    """

    def __init__(self, num_envs: int | None) -> None:
        self._num_envs = num_envs or 1
        self._has_env_axis = num_envs is not None
        self._calls: dict[int, tuple[Any, int, InfoSchema | None]] = {}
        self._count = 0
        self._packers = Packers()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, infos: Any, count: int) -> int:
        """Keep a copy of the infos of so many envs, or of a single env's info, and give the first id."""
        if not self._has_env_axis:
            own = own_info(infos)
            return 0 if own is NO_INFO else self.add_own([own])
        if type(infos) is not dict:
            infos = checked(infos, count)
        if not infos:
            return 0
        number = self._count + 1
        schema, pack = self._packers.get((count, *infos), (None, None)) if type(infos) is dict else (None, None)
        if pack is not None and (data := pack(infos.values())) is not None:
            self._calls[number] = data, count, schema
        else:
            _check_rows(infos, count, self._num_envs)
            self._calls[number] = copy_value(infos, keep_objects=True), count, None
            self._packers.learn(infos, count)
        self._count = number
        return number * self._num_envs

    def add_own(self, infos: list[Any]) -> int:
        """Keep a list of infos that nobody else will change, and give the first id."""
        self._count = number = self._count + 1
        self._calls[number] = infos, len(infos), None
        return number * self._num_envs

    def add_each(self, infos: list[Any]) -> Array:
        """The ids of any number of infos."""
        ids = np.zeros(len(infos), np.int64)
        for start in range(0, len(infos), self._num_envs):
            own = infos[start : start + self._num_envs]
            if not all(type(info) is dict and not info for info in own):
                ids[start : start + len(own)] = self.add_own(own) + np.arange(len(own))
        return ids

    def infos(self, ids: Array) -> list[Any]:
        """The infos with these ids, as an episode stores them."""
        numbers, places = np.divmod(ids, self._num_envs)
        pairs = zip(numbers.tolist(), places.tolist(), strict=True)
        return [self._info_at(number, place) if number else NO_INFO for number, place in pairs]

    def only(self, ids: Array) -> InfoLog:
        """A log without the calls that none of these ids names."""
        result = self.copy()
        numbers = np.unique(ids // self._num_envs).tolist()
        result._calls = {number: self._calls[number] for number in numbers if number}
        return result

    def copy(self) -> InfoLog:
        result = InfoLog(self._num_envs if self._has_env_axis else None)
        vars(result).update(vars(self), _calls=self._calls.copy())
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> InfoLog:
        return self.copy()  # The infos never change, and may hold a simulator's handles.

    def _info_at(self, number: int, place: int) -> Any:
        infos, count, schema = self._calls[number]
        if not isinstance(infos, list):
            infos = unpacked(infos if schema is None else schema.infos_in(infos), count)
            self._calls[number] = infos, count, None
        info = infos[place]
        return NO_INFO if type(info) is dict and not info else info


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


def checked(infos: Any, count: int) -> Any:
    """The infos of so many envs: packed, or as a list with a dict for each."""
    if infos is None or isinstance(infos, Mapping):
        return infos or {}
    if not isinstance(infos, (list, tuple)) or len(infos) != count or not all(isinstance(i, Mapping) for i in infos):
        raise TypeError(f"info: expected a dict of arrays, or a list of {count} dicts; found {shown(infos)}")
    return list(infos)


def final_obs_key(infos: Any) -> str | None:
    """The key under which infos, packed or as a list, have last observations; None if they have none."""
    for key in FINAL_OBS_KEYS:
        if any(key in info for info in infos) if isinstance(infos, list) else key in infos:
            return key
    return None


def final_obs_in(infos: Any, key: str, ended: Array) -> Any:
    """The last observations under that key. There must be one in each of these rows."""
    if isinstance(infos, list):
        return [info.get(key) for info in infos]
    given = infos[key]
    if type(given) is np.ndarray and given.dtype.hasobject:  # It has None where its mask is false.
        return given
    mask = infos.get(f"_{key}")
    if _is_mask(mask) and not (is_given := _flags_of(mask)[ended]).all():
        raise ValueError(f"final_obs: expected one in row {ended[is_given.argmin()]}, which has ended; found none")
    return given


def without_finals(infos: Any) -> Any:
    """The packed infos of a call that ended no episode. An env that reuses its dict may have left finals there."""
    if type(infos) is not dict or _FINAL_KEYS.isdisjoint(infos):
        return infos
    return {key: value for key, value in infos.items() if key not in _FINAL_KEYS}


def without_ends(infos: Any, count: int, is_of_step: bool) -> tuple[Any, Any]:
    """The infos of a same-step reset less all that is of the episodes that ended; and that part.

    It is `final_info`, and the entries that `RecordEpisodeStatistics` puts beside it. Both are packed, or lists.

    Args:
        is_of_step: Whether infos that have no `final_info` are the step's own, and so belong to both.
    """
    if isinstance(infos, list):
        rests, lasts = zip(*[without_ends(info, 1, is_of_step) for info in infos], strict=True)
        return list(rests), list(lasts)
    rest = dict(infos)
    last = rest.get("final_info")
    for key in _FINAL_KEYS.intersection(rest):
        del rest[key]
    statistics = {}
    if dict in map(type, rest.values()):
        keys = [key for key, value in rest.items() if type(value) is dict and value.keys() >= _STATISTICS]
        statistics = {own: rest.pop(own) for key in keys for own in (key, f"_{key}") if own in rest}
    if last is None:
        last = rest if is_of_step else {}
    if type(last) is dict or isinstance(last, Mapping):
        return rest, {**last, **statistics} if statistics else last
    pairs = zip(_by_env(last, count), unpacked(statistics, count), strict=True)
    return rest, [{**own, **more} for own, more in pairs]


def packed(infos: Any) -> Mapping[str, Any]:
    """Infos as one dict with masks, even if they or their `final_info` came with a dict for each env."""
    if not isinstance(infos, list):
        last = infos.get("final_info")
        return infos if last is None or isinstance(last, Mapping) else {**infos, "final_info": packed(_by_env(last))}
    result: dict[str, Any] = {}
    for key in {key: None for info in infos for key in info}:
        has_key = [info.get(key) is not None for info in infos]
        given = [info[key] for info, has in zip(infos, has_key, strict=True) if has]
        is_nested = key not in FINAL_OBS_KEYS and all(isinstance(value, Mapping) for value in given)
        values: list[Any] = [
            info[key] if has else {} if is_nested else next(iter(given), None)
            for info, has in zip(infos, has_key, strict=True)
        ]
        result[key], result[f"_{key}"] = packed(values) if is_nested else values, np.array(has_key)
    return result


def _by_env(final_info: Any, count: int | None = None) -> list[Any]:
    """A `final_info` that has a dict or None for each env, as Gymnasium had before version 1, as a list of dicts."""
    is_sequence = isinstance(final_info, (list, tuple)) or (isinstance(final_info, np.ndarray) and final_info.ndim == 1)
    infos = [{} if own is None else own for own in final_info] if is_sequence else final_info
    return checked(infos, len(infos) if count is None and is_sequence else count or 0)  # type: ignore[no-any-return]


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
    if mask is not None and (missing := np.flatnonzero(needed & ~_flags_of(mask))).size:
        raise ValueError(f"info_fields: expected {name!r} in the info of every step, found none in env {missing[0]}")
    if isinstance(values, dict):
        return {key: _values_of(values, key, needed) for key in values if not (key[:1] == "_" and key[1:] in values)}
    if isinstance(values, np.ndarray) and values.dtype == object:  # Gymnasium packs lists and np.bool_ as objects.
        present = values[needed.argmax()]
        values = [value if is_needed else present for value, is_needed in zip(values, needed, strict=True)]
    numbers = as_numbers(values)
    if numbers is None:
        return [values] * len(needed) if isinstance(values, str) else values
    return numbers if numbers.ndim else numbers.repeat(len(needed))  # One value belongs to every env.


def _merged(mask: Array, chosen: Any, others: Any) -> Any:
    """The rows of `chosen` where the mask is true, and of `others` elsewhere."""
    if isinstance(chosen, np.ndarray) and isinstance(others, np.ndarray) and chosen.shape == others.shape:
        return np.where(mask.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, others)
    return [a if take else b for take, a, b in zip(mask, chosen, others, strict=True)]


def unpacked(info: Mapping[Any, Any], count: int) -> list[dict[Any, Any]]:
    """A dict for each of so many envs, from their packed infos."""
    by_env: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, values in info.items():
        if isinstance(key, str) and key[:1] == "_" and key[1:] in info and _is_mask(values):
            continue
        if isinstance(values, dict):
            values = unpacked(values, count)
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


def _check_rows(infos: Any, count: int, num_envs: int) -> None:
    """Refuse packed infos that are for another number of envs. An array with other rows is one value for all."""
    for key, value in infos.items() if isinstance(infos, Mapping) else ():
        is_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in infos and _is_mask(value)
        rows = len(value) if is_mask or getattr(value, "ndim", 0) > 0 else count
        if rows != count and (is_mask or rows == num_envs):
            raise ValueError(printable(f"info: expected {count} rows in {key!r}, one per env, found {rows}"))
        _check_rows(value, count, num_envs)


def _flags_of(mask: Any) -> Array:
    """A mask as an array. It may be a tensor on a GPU."""
    return np.asarray(as_numbers(mask), bool)


def _is_mask(value: Any) -> bool:
    flags = None if value is None else as_numbers(value)
    return flags is not None and flags.dtype == bool and flags.ndim == 1
