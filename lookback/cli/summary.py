"""What `lookback show` says of all the episodes in a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lookback.cli.entries import Entries
from lookback.facts import Facts, Ranges, column_of_fact, place_of_value, places_not_finite
from lookback.items.descriptions import brief, labels_text
from lookback.items.labels import label_names
from lookback.text import counted, shortened, some_of
from lookback.views import Row, Table, shown_positions

_MOST_PLACES = 5
_MOST_VALUES = 6
_MOST_LINES = 20  # For leaves, and for labels.
_LABEL_CHARACTERS = 60  # In a row of the table.


def summary_lines(entries: Entries, facts: list[Facts], ranges: Ranges, noun: str) -> Iterator[str]:
    """The spread of lengths, returns, leaves and labels, and where there is a NaN."""
    for name, key in (("length", "steps"), ("return", "return")):
        if np.isfinite(values := column_of_fact(facts, key)).any():
            yield f"{name}: {_spread(values, noun)}"
    names = [name for name, own in ranges.items() if np.isfinite(own).any()]
    yield from (f"{name}: {_extremes(entries, name, ranges[name])}" for name in names[:_MOST_LINES])
    yield from some_of(names, _MOST_LINES)[_MOST_LINES:]
    labels = [own.get("labels", {}) for own in facts]
    lines = [f"labels.{name}: {_label_summary([own.get(name) for own in labels])}" for name in label_names(labels)]
    yield from some_of(lines, _MOST_LINES)
    hit = _not_finite(facts)
    if hit:
        yield f"NaN or infinity in {counted(len(hit), noun)}: {', '.join(some_of(list(map(str, hit)), _MOST_VALUES))}"
    for number in hit[:_MOST_PLACES]:
        yield f"  {noun} {number}: {', '.join(places_not_finite(entries.without_frames(number)))}"


def sorted_numbers(facts: list[Facts], by: str | None) -> list[int]:
    """The episodes' numbers by their "length" or "return": lowest first, and a NaN last."""
    values = np.zeros(len(facts)) if by is None else column_of_fact(facts, "steps" if by == "length" else by)
    return np.argsort(values, kind="stable").tolist()  # type: ignore[no-any-return]


def table_of_facts(facts: list[Facts], numbers: list[int], noun: str) -> Table:
    """A row for the first and the last of the episodes with these numbers, and for a few that have a NaN."""
    keys = ["steps", "lookback", "return", "ended"]
    has_labels = any(own.get("labels") for own in facts)
    table = Table([noun, *keys, *(["labels"] if has_labels else []), ""], [])
    also = map(numbers.index, _not_finite(facts)[:_MOST_PLACES])
    for position in shown_positions(0, len(numbers), False, also):
        if position is None:
            table.add_gap()
            continue
        own = facts[numbers[position]]
        cells = [fact if isinstance(fact := own.get(key, ""), str) else brief(fact) for key in keys]
        if has_labels:
            cells.append(shortened(labels_text(own.get("labels", {})), _LABEL_CHARACTERS))
        table.rows.append(Row([str(numbers[position]), *cells, "" if own["finite"] else "NaN or infinity"]))
    return table


def _not_finite(facts: list[Facts]) -> list[int]:
    return [number for number, own in enumerate(facts) if not own["finite"]]


def _spread(values: np.ndarray[Any, Any], noun: str) -> str:
    numbers = np.flatnonzero(np.isfinite(values))
    least, most = numbers[values[numbers].argmin()], numbers[values[numbers].argmax()]
    return (
        f"mean {values[numbers].mean():.6g}, median {np.median(values[numbers]):.6g}, "
        f"min {values[least]:.6g} ({noun} {least}), max {values[most]:.6g} ({noun} {most})"
    )


def _extremes(entries: Entries, name: str, ranges: np.ndarray[Any, Any]) -> str:
    """The least and the largest number of a leaf, each with its episode and its step."""

    def described(number: int, value: float) -> str:
        return f"{value:.6g} (episode {number}, {place_of_value(entries.without_frames(number), name, value)})"

    least, most = int(np.nanargmin(ranges[:, 0])), int(np.nanargmax(ranges[:, 1]))
    return f"min {described(least, ranges[least, 0])}, max {described(most, ranges[most, 1])}"


def _label_summary(values: list[Any]) -> str:
    """How often each value occurs, with None for episodes that lack the label. Of many numbers, their spread."""
    counts = Counter(map(brief, values))
    are_numbers = all(value is None or isinstance(value, (int, float, np.integer, np.floating)) for value in values)
    if are_numbers and len(counts) > _MOST_VALUES:
        numbers = np.array(values, float)
        if np.isfinite(numbers).any():
            others = np.count_nonzero(~np.isfinite(numbers))
            return _spread(numbers, "episode") + (f"; missing or not finite in {others}" if others else "")
    frequent = [f"{value} ({counted(count, 'episode')})" for value, count in counts.most_common()]
    return ", ".join(some_of(frequent, _MOST_VALUES))
