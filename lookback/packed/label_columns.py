"""The labels of many episodes as columns, and as a store for the reader."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lookback.batches.keys import is_label, part_in
from lookback.items.labels import LABELS, column_of, label_names
from lookback.items.layout import layout_of_arrays
from lookback.items.structure import LEAF, branch
from lookback.items.values import Array
from lookback.packed.steps import PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import PerEpisode


class LabelColumns:
    """The columns of the labels in the `custom_data` of some episodes, which never changes. Each is made once."""

    def __init__(self, custom_data: Sequence[Mapping[Any, Any]]) -> None:
        self.custom_data = custom_data
        self._columns: dict[Any, Array] = {}
        self._last_added: tuple[PackedSteps, tuple[Any, ...], PackedSteps] | None = None

    @cached_property
    def names(self) -> list[Any]:
        return label_names(self.custom_data)

    def column(self, name: Any) -> Array:
        if name not in self._columns:
            self._columns[name] = column_of([own.get(name) for own in self.custom_data])
        return self._columns[name]

    def name_of(self, view: Array) -> Any:
        """The label whose column this array is a view of, or None."""
        return next((name for name, column in self._columns.items() if np.may_share_memory(view, column)), None)

    def added_to(self, steps: PackedSteps, names: tuple[Any, ...]) -> PackedSteps:
        """`with_labels` for all the episodes. A training loop asks for the same again and again, so that is kept."""
        last = self._last_added
        if last is None or last[0] is not steps or last[1] != names:
            last = self._last_added = steps, names, with_labels(steps, self, names)
        return last[2]


def with_labels(
    steps: PackedSteps, columns: LabelColumns, names: Iterable[Any], episodes: Array | slice = slice(None)
) -> PackedSteps:
    """The steps with one more store, of the labels that these keys or paths ask for, unless a field has its name.

    Args:
        episodes: Which rows of the columns belong to the chunks of the steps.
    """
    asked = {name for name in names if is_label(name) and part_in(steps, name).key not in steps.columns}
    if not asked or LABELS in steps.columns:
        return steps
    chosen = [label for label in columns.names if f"{LABELS}.{label}" in asked]
    if len(chosen) < len(asked):  # All are asked for, or an error is to list them.
        chosen = columns.names
    leaves = [columns.column(label)[episodes] for label in chosen]
    layout = layout_of_arrays(branch(dict, dict.fromkeys(chosen, LEAF)), leaves)
    return steps.with_columns({LABELS: PerEpisode(ArrayStore(layout, leaves, len(steps.stops)), steps.stops)})
