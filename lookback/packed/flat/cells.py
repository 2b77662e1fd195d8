"""What the text or the bytes in a column stand for: numbers, flags, arrays, images, or just text."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.items.values import Array, as_numbers, object_array
from lookback.packed.flat.values import CellError, NoValues, missing, quoted
from lookback.signals import raise_if_from_handler

_FLAG_WORDS = {"true": True, "false": False, "np.true_": True, "np.false_": False}
_CODE = re.compile(r"0\d+")  # A label such as 007 is another than 7.
_INTEGER = re.compile(r"[+-]?[0-9]+")
_TOKEN = re.compile(r"[\[\]()]|[^\s,\[\]()]+")
_PRINTED_ARRAY = re.compile(r"(?:array|tensor|np\.\w+)\(([^()]*?)(?:,\s*\w+=[^,()]+)*\)")
_PRINTED_DICT = re.compile(r"\s*\{.*: (?:array|tensor|np\.\w+)\(", re.DOTALL)
# These are meant as numbers, though they cannot be read as any: "1,5", "1 000", "50%", "[1. 2. ... 9.]".
_LOCAL_NUMBER = re.compile(r"[+-]?[0-9][0-9.]*(?:[,'\s][0-9.]+)+(?:[eE][+-]?[0-9]+)?")
_NUMBER_LIKE = re.compile(rf"{_LOCAL_NUMBER.pattern}|[+-]?[0-9.,]+\s*%|\[+\s*[+-]?[0-9].*\]", re.DOTALL)
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff")
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x04\x22\x4d\x18")  # The last starts an lz4 frame.
_PICKLES_AS_TEXT = re.compile(r"(?:BCJNG|gA[IJKLMNOPQRSTUVWX])[A-Za-z0-9+/]{16,}={0,2}")  # The same, in base64.


class Pickled(ValueError):
    """A column holds pickles."""


def is_image(cell: Any) -> bool:
    return isinstance(cell, bytes) and cell.startswith(_IMAGES)


def interpreted(leaf: Array, name: str, is_text_meant: bool = False) -> Array:
    """A leaf of objects as numbers or frames, if that is what it holds; else as text.

    Args:
        is_text_meant: Whether text stays text even if it spells a number.
    """
    if leaf.dtype.kind != "O" or not leaf.size:
        return leaf
    cells, per_row = leaf.ravel().tolist(), leaf.size // len(leaf)
    try:
        found = _interpreted(cells, name, is_text_meant)
    except CellError as error:
        raise CellError(error.template, error.row // per_row) from None
    return found.reshape(*leaf.shape, *found.shape[1:])


def _interpreted(cells: list[Any], name: str, is_text_meant: bool) -> Array:
    first = next((cell for cell in cells if cell is not None), None)
    if is_image(first):
        return _frames(cells, name)
    if _is_pickle(first):
        raise Pickled(f"{name}: found packed pickles, which are never loaded; save the values themselves")
    cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
    if not is_text_meant and (numbers := _as_numbers(cells, name)) is not None:
        return numbers
    for cell in (cell for cell in cells if cell is not None and not isinstance(cell, str)):
        raise TypeError(f"{name}: expected numbers, text or images, found {quoted(cell)}")
    return object_array(cells)


def _is_pickle(cell: Any) -> bool:
    if isinstance(cell, bytes):
        return cell.startswith(_PICKLES) or _is_pickle(cell.decode("latin-1"))
    return isinstance(cell, str) and _PICKLES_AS_TEXT.fullmatch(cell) is not None


def _as_numbers(cells: list[Any], name: str) -> Array | None:
    """The cells as an array of numbers; None if no cell is a number. If one is, all must be."""
    if set(map(type, cells)) == {str} and "_" not in "".join(cells):  # To Python, "1_2" is 12.
        for kind, dtype in (int, np.int64), (float, np.float64):
            with suppress(ValueError):
                try:
                    return np.fromiter(map(kind, cells), dtype, len(cells))
                except OverflowError:  # A float would round such an integer.
                    return None
    parsed = {text: _parsed(text) for text in {cell for cell in cells if isinstance(cell, str)}}
    values = [parsed[cell] if isinstance(cell, str) else _if_numbers(cell) for cell in cells]
    is_meant = any(value is not None for value in values)
    if not is_meant and not any(_NUMBER_LIKE.fullmatch(text.strip()) for text in parsed):
        return None
    shape = None
    for row, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if value is None and is_blank(cell):
            raise missing(name, row)
        if value is None:
            is_local = _LOCAL_NUMBER.fullmatch(str(cell).strip())
            hint = "; write it with a decimal point, and with nothing between thousands" if is_local else ""
            raise CellError(f"{name}: expected numbers, found {quoted(cell)} in {{row}}{hint}", row)
        own = np.shape(value) if isinstance(value, (list, np.ndarray)) else ()
        if own != (shape := own if shape is None else shape):
            raise CellError(f"{name}: expected shape {shape}, found {own} in {{row}}", row)
    return as_numbers(values)


def labels_in_text(cells: list[Any]) -> list[Any]:
    """The values of a label in a CSV file: None for an empty cell, and numbers or flags if all others spell one."""
    values = [None if is_blank(cell) else cell for cell in cells]
    parsed = [_parsed(value) if isinstance(value, str) else value for value in values]
    has_text = any(number is None and value is not None for number, value in zip(parsed, values, strict=True))
    has_codes = any(isinstance(value, str) and _CODE.fullmatch(value.strip()) for value in values)
    return values if has_text or has_codes else parsed


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or type(cell).__name__ == "NAType"


def check_not_all_blank(leaf: Array, name: str) -> None:
    if leaf.dtype.kind == "O" and leaf.size and all(map(is_blank, leaf.flat)):
        raise NoValues(f"{name}: expected a value in each row, found none in any")


def check_no_printed_dicts(leaf: Array, name: str) -> None:
    """A dict of arrays that was saved with `str` is no text to learn from."""
    if leaf.size and isinstance(first := leaf.flat[0], str) and _PRINTED_DICT.match(first):
        raise CellError(
            f"{name}: expected numbers or text, found the printed dict {quoted(first)} in {{row}}; save a column for "
            f"each part, such as {name}.pos, or save JSON Lines",
            0,
        )


def _if_numbers(cell: Any) -> Any:
    return cell if cell is not None and as_numbers(cell) is not None else None


def _parsed(text: str) -> Any:
    """The number, the flag or the array that a text spells; None if it spells none."""
    text = _PRINTED_ARRAY.sub(r"\1", text).strip()
    if not text.startswith(("[", "(")):
        return _scalar(text)
    lists: list[list[Any]] = [[]]
    for token in _TOKEN.findall(text):
        if token in "[(":
            lists.append([])
        elif token in "])" and len(lists) > 1:
            inner = lists.pop()
            lists[-1].append(inner)
        elif (number := _scalar(token)) is not None:
            lists[-1].append(number)
        else:
            return None
    return as_numbers(lists[0][0]) if len(lists) == 1 and len(lists[0]) == 1 else None


def _scalar(text: str) -> Any:
    if text.lower() in _FLAG_WORDS:
        return _FLAG_WORDS[text.lower()]
    try:
        return None if "_" in text else int(text) if _INTEGER.fullmatch(text) else float(text)
    except ValueError:
        return None


def _frames(cells: list[Any], name: str) -> Array:
    """The decoded images of some cells. Those in colour are (H, W, 3), and grey ones (H, W)."""
    pillow, frames = optional_module("PIL.Image", "pillow", "video"), []
    for row, cell in enumerate(cells):
        if cell is None:
            raise missing(name, row)
        try:
            image = pillow.open(io.BytesIO(cell), formats=("PNG", "JPEG"))
            frames.append(np.asarray(image if image.mode in ("L", "I", "I;16") else image.convert("RGB")))
        except (OSError, SyntaxError, TypeError, pillow.DecompressionBombError) as error:
            raise_if_from_handler(error)
            raise CellError(f"{name}: expected a PNG or a JPEG, found a damaged one in {{row}}", row) from error
        if frames[-1].shape != frames[0].shape:
            raise CellError(
                f"{name}: expected images of shape {frames[0].shape}, found {frames[-1].shape} in {{row}}", row
            )
    return np.stack(frames)
