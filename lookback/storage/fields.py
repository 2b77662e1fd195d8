"""A store for each field of a step, and whether checked steps fit them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lookback.items import dtypes
from lookback.items.dtypes import DType
from lookback.items.layout import Layout
from lookback.items.steps import Leaves, Schema, Steps
from lookback.items.structure import place
from lookback.items.values import Array
from lookback.storage.store import Rows, Store

_STORED_WITH = {"next_obs": "obs"}


class Cast(NamedTuple):
    """A leaf that comes in another dtype than it is stored in, so that its values must be looked at."""

    name: Any
    position: int
    dtype: DType
    exact: bool  # Whether the leaf must widen rather than round a float.


class FieldStores:
    """The store of each field, by name. It never changes: a step that needs a new or wider store gets a new one.

    Args:
        declared: The fields whose dtypes were declared, and so never widen.
    """

    __slots__ = ("_casts", "declared", "stores")

    def __init__(self, stores: dict[Any, Store], declared: frozenset[Any] = frozenset()) -> None:
        self.stores = stores
        self.declared = declared
        self._casts: dict[Schema, list[Cast]] = {}  # Of each schema that has fitted these stores.

    def layout_of(self, name: Any) -> Layout | None:
        store = self.stores.get(_STORED_WITH.get(name, name))
        return None if store is None else store.layout

    def is_declared(self, name: Any) -> bool:
        return _STORED_WITH.get(name, name) in self.declared

    def replaced(self, stores: Mapping[Any, Store], declared: bool = False) -> FieldStores:
        """A copy with the given stores added, or put in place of those with the same names."""
        return FieldStores({**self.stores, **stores}, self.declared.union(stores) if declared else self.declared)

    def casts_of(self, schema: Schema) -> list[Cast] | None:
        """What is left to check of steps in this schema; None unless `fitted` has passed their like before."""
        return self._casts.get(schema)

    def fits(self, steps: Steps) -> bool:
        """Whether `put` takes these steps as they are, as far as `casts_of` can tell."""
        casts = self._casts.get(steps.schema)
        if casts is None:
            return False
        for name, position, dtype, exact in casts:  # noqa: SIM110
            if not dtypes.holds(dtype, steps.leaves[name][position], exact):
                return False
        return True

    def fitted(self, steps: Steps, new_store: Callable[[Any, Layout], Store]) -> tuple[FieldStores, Leaves]:
        """The stores that these steps need, and their leaves in the order of those stores'."""
        result, leaves = self, {}
        for name, layout in steps.schema:
            key = _STORED_WITH.get(name, name)
            if key not in result.stores:
                result = result.replaced({key: new_store(key, layout.as_arrays)})
            leaves[name] = result.stores[key].layout.aligned(layout, steps.leaves[name], str(name))
            result = result._holding(name, leaves[name])
        if result is not self and "next_obs" in leaves and "obs" in leaves:
            result = result._holding("obs", leaves["obs"])  # If `next_obs` has widened their store, it must hold both.
        if result is self and all(leaves[name] is steps.leaves[name] for name in leaves):
            self._casts[steps.schema] = self._find_casts(steps.schema)
        return result, leaves

    def view(self, rows: slice) -> Leaves:
        """The leaves of every field in these rows, with nothing copied."""
        return {name: store.view(rows) for name, store in self.stores.items()}

    def put(self, rows: Rows, leaves: Leaves) -> None:
        stores = self.stores
        for name, arrays in leaves.items():
            stores[name].put(rows, arrays)

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    def _holding(self, name: Any, leaves: list[Array]) -> FieldStores:
        """These stores, with one widened if these values need that."""
        key = _STORED_WITH.get(name, name)
        store = self.stores[key]
        if key not in self.declared:
            layout = store.layout_for(leaves)
            return self if layout is store.layout else self.replaced({key: store.cast(layout)})
        for leaf, dtype, path in zip(leaves, store.layout.dtypes, store.layout.paths, strict=True):
            if not self._may_round(name, leaf.dtype) and not dtypes.holds(dtype, leaf):
                found = dtypes.first_not_held(dtype, leaf)
                raise ValueError(f"{place(str(name), path)}: expected a value that {dtype} holds, found {found}")
        return self

    def _find_casts(self, schema: Schema) -> list[Cast]:
        casts = []
        for name, layout in schema:
            stored = self.stores[_STORED_WITH.get(name, name)].layout
            for position, (given, dtype) in enumerate(zip(layout.dtypes, stored.dtypes, strict=True)):
                if given != dtype and not self._may_round(name, given):
                    casts.append(Cast(name, position, dtype, not self.is_declared(name)))
        return casts

    def _may_round(self, name: Any, given: DType) -> bool:
        """Whether integers may be rounded: only for a declared reward, which is a float however the env writes it."""
        return name == "reward" and given.kind in "iu" and name in self.declared
