"""The tables and strips of frames that notebooks and the command line show, as text or HTML.

Whatever came from a user is escaped here.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from lookback.text import printable

_EDGE_ROWS = 8
_FRAME_PIXELS = 128
_LINE_CHARACTERS = 40  # A longer cell may wrap, so that a wide table still fits the page.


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

    def html(self, captions: Sequence[str], strips: Sequence[Strip] = ()) -> str:
        """The table as HTML, below some lines of text and some strips of frames.

        Lookback rows are dimmed and shaded, to suit light and dark pages, and a rule follows them.
        """

        def line(tag: str, cells: list[str], style: str = "") -> str:
            inner = "".join(f'<{tag} style="{_style_of(cell)}">{_escaped(cell)}</{tag}>' for cell in cells)
            return f"<tr{style}>{inner}</tr>"

        lines = [line("th", [*self.header, ""])]
        for index, row in enumerate(self.rows):
            style = ' class="lookback" style="opacity:.65;font-style:italic;background:rgba(128,128,128,.2)"'
            if not row.is_lookback:
                style = ' style="border-top:2px solid"' if index and self.rows[index - 1].is_lookback else ""
            lines.append(line("td", [*row.cells, "lookback" if row.is_lookback else ""], style))
        above = [f"<p><code>{_escaped(caption)}</code></p>" for caption in captions]
        above += [strip.html() for strip in strips]
        table = f'<table style="border-collapse:collapse;font-family:monospace">{"".join(lines)}</table>'
        return f'<div>{"".join(above)}<div style="overflow-x:auto">{table}</div></div>'


class Strip(NamedTuple):
    """Some frames of a camera. Each has its step, and its pixels as uint8 of shape (H, W, 3)."""

    name: str
    frames: list[tuple[int, Any]]

    def html(self) -> str:
        """The frames side by side, as small PNG images within the page."""
        if find_spec("PIL") is None:
            return f"<p><code>{_escaped(self.name)}</code>: install pillow to see its frames here.</p>"
        style = f"height:{_FRAME_PIXELS}px;image-rendering:pixelated;display:block"
        figures = "".join(
            f'<div><img src="{_png_address(pixels)}" alt="t={t}" style="{style}"/><small>t={t}</small></div>'
            for t, pixels in self.frames
        )
        row = f'<div style="display:flex;flex-wrap:wrap;gap:4px;margin-bottom:8px">{figures}</div>'
        return f"<code>{_escaped(self.name)}</code>{row}"


def _style_of(cell: str) -> str:
    wrapping = "white-space:nowrap" if len(cell) <= _LINE_CHARACTERS else f"min-width:{_LINE_CHARACTERS}ch"
    colour = ";color:#d22" if re.search(r"(?<![\w'])(nan|inf|NaN or infinity)\b", cell) else ""
    return f"padding:2px 10px;text-align:left;vertical-align:top;{wrapping}{colour}"


def _png_address(pixels: Any) -> str:
    from base64 import b64encode

    from PIL import Image

    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((4 * _FRAME_PIXELS, _FRAME_PIXELS))
    image.save(file, "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def _escaped(text: str) -> str:
    """Text for a page. Notebooks typeset what lies between dollars, unless they are in different elements."""
    from html import escape

    return escape(printable(text)).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def shown_positions(lookback: int, size: int, everything: bool, also: Iterable[int] = ()) -> list[int | None]:
    """The rows of a table, with None for each gap: all, or those at the edges, around index 0 and in `also`."""
    if everything or size <= 3 * _EDGE_ROWS:
        return list(range(size))
    near = {
        *range(max(lookback - _EDGE_ROWS // 2, 0), min(lookback + _EDGE_ROWS, size)),
        *range(size - _EDGE_ROWS, size),
        *also,
    }
    positions: list[int | None] = []
    for position in sorted(near):
        if position and position - 1 not in near:
            positions.append(None)
        positions.append(position)
    return positions
