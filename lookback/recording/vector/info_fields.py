"""The entries of a vector env's infos that are recorded as fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.items.trees import map_together
from lookback.items.values import Array, as_numbers
from lookback.recording.settings import entry_of
from lookback.storage.fields import FieldStores


def info_fields(
    names: tuple[str, ...], info: Mapping[str, Any], running: Array, finals: Array | None, staged: FieldStores
) -> Any:
    """Each field, with a row per env. The envs in the mask `finals` have theirs in `final_info`."""
    if not running.any():  # Every env is resetting, so the row is never read.
        layouts = {name: staged.stores[name].layout for name in names}
        return {name: layout.build(layout.allocate(len(running))) for name, layout in layouts.items()}
    if finals is None or "final_info" not in info:  # Without one, the step's own info is all there is.
        return {name: _values_of(info, name, running) for name in names}
    values = {name: _values_of(info["final_info"], name, finals) for name in names}
    if finals.all():
        return values
    others = {name: _values_of(info, name, ~finals) for name in names}
    return map_together(lambda both: _merged(finals, *both), [values, others])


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
