"""A ring's rows as they were at one moment, for a save that runs while the ring is written to.

A writer first sets aside each block of rows that the save has yet to read. The save's thread moves those blocks to a
temporary file, so the writer never waits for the disk and memory stays flat. Neither takes a lock, since a signal
handler may wait for the save in the middle of a write: whoever first enters a block in a dict has claimed it.
"""

from __future__ import annotations

import mmap
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import numpy as np

from lookback.items.stand_ins import Streamed
from lookback.items.values import Array
from lookback.storage.store import Rows

_BLOCK_BYTES = 1 << 16
_READ_BYTES = 1 << 24  # Beside a busy thread, each read and each write waits milliseconds for the interpreter.
_LEAST_BYTES = 1 << 20  # A smaller leaf is simply copied.
_PAUSE_SECONDS = 1e-4  # Long enough for a waiting thread to wake.


class FrozenRows:
    """The leaves of one save.

    Args:
        new_file: Opens the temporary file for blocks that were set aside.
    """

    def __init__(self, new_file: Callable[[], IO[bytes]]) -> None:
        self._new_file = new_file
        self._file: IO[bytes] | None = None
        self._leaves: dict[Any, list[FrozenLeaf]] = {}  # By field.
        self.in_memory: deque[tuple[FrozenLeaf, int]] = deque()  # The blocks that have yet to go to the file.
        self._next_pause = 0.0

    def frozen(self, name: Any, leaf: Array, first_row: int) -> Any:
        """What stands for a leaf of a field in the state. The leaf's rows are the field's from `first_row` on."""
        if leaf.dtype.kind == "O" or leaf.nbytes < _LEAST_BYTES:  # A ring replaces its objects, and never changes them.
            return leaf.copy()
        self._leaves.setdefault(name, []).append(result := FrozenLeaf(leaf, first_row, self))
        return result

    def set_aside(self, rows: Rows, names: Collection[Any]) -> None:
        """Keep these rows of these fields, which are about to be overwritten."""
        for name in names:
            for leaf in self._leaves.get(name, ()):
                leaf.set_aside(rows)
        if self.in_memory:
            self._let_save_run()

    def _let_save_run(self) -> None:
        """Pause briefly, once per switch interval, so that the save's thread gets the interpreter.

        Python forces a switch only after a whole interval in which the interpreter was never released. NumPy releases
        it for each copy, but so briefly that the save's thread wakes too late. That thread would wait for many
        intervals, while blocks pile up in memory.
        """
        if time.monotonic() >= self._next_pause:
            time.sleep(_PAUSE_SECONDS)
            self._next_pause = time.monotonic() + sys.getswitchinterval()

    def spill(self) -> None:
        """Move the blocks that have been set aside to the file. Only the save's thread calls this."""
        for _ in range(0, len(self.in_memory), _READ_BYTES // _BLOCK_BYTES):
            self._file = self._file or self._new_file()
            at, blocks, size = self._file.tell(), [], 0
            while self.in_memory and size < _READ_BYTES:
                leaf, number = self.in_memory.popleft()
                if isinstance(block := leaf.claimed[number], bytes):
                    leaf.claimed[number] = at + size
                    blocks.append(block)
                    size += len(block)
            self._file.write(b"".join(blocks))
            self._file.flush()

    def spilled(self) -> mmap.mmap:
        if self._file is None:
            raise RuntimeError("no block has been moved to the file")
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def close(self) -> None:
        self._leaves = {}
        self.in_memory.clear()
        if self._file is not None:
            self._file.close()


class FrozenLeaf(Streamed):
    """One leaf.

    Attributes:
        claimed: By the number of a block, its bytes as they were, or their place in the file; None once it is read.
    """

    def __init__(self, leaf: Array, first_row: int, owner: FrozenRows) -> None:
        super().__init__(leaf.dtype, leaf.shape)
        self.claimed: dict[int, bytes | int | None] = {}
        self._leaf, self._first_row, self._owner = leaf, first_row, owner
        self._row_bytes = leaf.nbytes // len(leaf)
        self._block_rows = max(_BLOCK_BYTES // self._row_bytes, 1)

    def set_aside(self, rows: Rows) -> None:
        size, count = len(self._leaf), self._block_rows
        if isinstance(rows, slice):
            start, stop = max((rows.start or 0) - self._first_row, 0), min(rows.stop - self._first_row, size)
            numbers: Collection[int] = range(start // count, (stop - 1) // count + 1) if start < stop else ()
        else:
            own = rows - self._first_row
            numbers = set((own[(own >= 0) & (own < size)] // count).tolist())
        for number in numbers:
            if number not in self.claimed:
                self.claimed.setdefault(number, self._leaf[number * count : (number + 1) * count].tobytes())
                self._owner.in_memory.append((self, number))

    def pieces(self) -> Iterator[Any]:
        block_bytes = self._block_rows * self._row_bytes
        step = self._block_rows * max(_READ_BYTES // block_bytes, 1)
        buffer = np.empty((min(step, len(self._leaf)), *self.shape[1:]), self.dtype)
        for start in range(0, len(self._leaf), step):
            rows = buffer[: len(self._leaf) - start]
            rows[...] = self._leaf[start : start + step]
            # A block that nobody has claimed by now was not written to while it was copied.
            piece, spilled = rows.reshape(-1).view(np.uint8).data, None
            for number, at in enumerate(range(0, len(piece), block_bytes), start // self._block_rows):
                kept, size = self.claimed.setdefault(number, None), min(block_bytes, len(piece) - at)
                if isinstance(kept, int):
                    spilled = spilled or self._owner.spilled()
                    kept = spilled[kept : kept + size]
                if kept is not None:
                    piece[at : at + size], self.claimed[number] = kept, None
            self._owner.spill()
            yield piece
