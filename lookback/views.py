"""The tables that notebooks and the command line show, as text or HTML.

Whatever came from a user is escaped here.
"""

from __future__ import annotations

from typing import NamedTuple

from lookback.text import printable

_EDGE_ROWS = 8
_CELL = "padding:2px 10px;text-align:left;white-space:nowrap"


class Row(NamedTuple):
    """One row of a table: the text of its cells, and whether it shows a step of the lookback."""

    cells: list[str]
    is_lookback: bool = False


class Table(NamedTuple):
    """A header and rows of text, which can be rendered for a terminal or a notebook."""

    header: list[str]
    rows: list[Row]

    def add_gap(self) -> None:
        """Add the row that stands for those left out."""
        self.rows.append(Row(["..."] + [""] * (len(self.header) - 1)))

    def text(self) -> str:
        """The table as aligned lines of text."""
        lines = [[printable(cell) for cell in cells] for cells in (self.header, *(row.cells for row in self.rows))]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        notes = ["", *("  (lookback)" if row.is_lookback else "" for row in self.rows)]
        padded = ["  ".join(map(str.ljust, cells, widths)) + note for cells, note in zip(lines, notes, strict=True)]
        return "\n".join(line.rstrip() for line in padded)

    def html(self, caption: str) -> str:
        """The table as HTML.

        Lookback rows are dimmed and shaded, to suit light and dark pages, and a rule follows them.
        """
        from html import escape

        def line(tag: str, cells: list[str], style: str = "") -> str:
            inner = "".join(f'<{tag} style="{_CELL}">{escape(printable(cell))}</{tag}>' for cell in cells)
            return f"<tr{style}>{inner}</tr>"

        lines = [line("th", [*self.header, ""])]
        for index, row in enumerate(self.rows):
            style = ' class="lookback" style="opacity:.65;font-style:italic;background:rgba(128,128,128,.2)"'
            if not row.is_lookback:
                style = ' style="border-top:2px solid"' if index and self.rows[index - 1].is_lookback else ""
            lines.append(line("td", [*row.cells, "lookback" if row.is_lookback else ""], style))
        title = f"<p><code>{escape(printable(caption))}</code></p>"
        return (
            f'<div>{title}<table style="border-collapse:collapse;font-family:monospace">{"".join(lines)}</table></div>'
        )


def shown_positions(lookback: int, size: int, everything: bool) -> list[int | None]:
    """The rows of a table: all, or those at the edges and around index 0, with None for each gap."""
    if everything or size <= 3 * _EDGE_ROWS:
        return list(range(size))
    near = {
        *range(max(lookback - _EDGE_ROWS // 2, 0), min(lookback + _EDGE_ROWS, size)),
        *range(size - _EDGE_ROWS, size),
    }
    positions: list[int | None] = []
    for position in sorted(near):
        if position and position - 1 not in near:
            positions.append(None)
        positions.append(position)
    return positions
