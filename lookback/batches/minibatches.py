"""`minibatches`: a batch in shuffled parts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lookback.arguments import flag, integer, shown
from lookback.batches.draws import generator_from
from lookback.batches.source import Batch, Seed
from lookback.items import accessors
from lookback.items.structure import flatten, leaves_of, place, structure_of
from lookback.items.values import Array, own_objects

_SHARED_DTYPES = {f"torch.{name}" for name in ("bool", "uint8", "int32", "int64", "float32", "float64")}


def minibatches(
    batch: Mapping[Any, Any], size: int, *, epochs: int = 1, drop_last: bool = False, rng: Seed = None
) -> Iterator[Batch]:
    """Shuffled parts of a batch, nested as it is, of arrays or tensors as it had.

    An epoch has each row once, in ⌈rows / size⌉ parts whose sizes differ by at most 1.

    Args:
        drop_last: Give parts of exactly `size`, and leave out the rows that remain.
        rng: A NumPy generator or a seed.

    >>> [len(part["obs"]) for part in minibatches({"obs": np.arange(10)}, 4)]
    [4, 3, 3]
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"expected a batch, a dict of arrays such as transitions gives; found {shown(batch)}")
    size, epochs = integer(size, "size", 1), integer(epochs, "epochs")
    structure = structure_of(batch, None)
    leaves = flatten(structure, batch, "batch")
    rows = _row_count(leaves, [path for path, _ in leaves_of(structure)])
    parts = rows // size if flag(drop_last, "drop_last") else -(-rows // size)
    used = parts * size if drop_last else rows
    generator, build, takers = generator_from(rng), accessors.builder(structure), list(map(_taker, leaves))

    def shuffled() -> Iterator[Batch]:
        for _ in range(epochs if parts else 0):
            order, (least, longer) = generator.permutation(rows), divmod(used, parts)
            for start, stop in pairwise(part * least + min(part, longer) for part in range(parts + 1)):
                chosen = order[start:stop]
                yield build([take(chosen) for take in takers])

    return shuffled()


def _row_count(leaves: list[Any], paths: list[tuple[Any, ...]]) -> int:
    for leaf, path in zip(leaves, paths, strict=True):
        if not getattr(leaf, "shape", ()):
            raise TypeError(f"{place('batch', path)}: expected an array or a tensor with rows, found {shown(leaf)}")
        if len(leaf) != len(leaves[0]):
            raise ValueError(
                f"{place('batch', path)}: expected {len(leaves[0])} rows like {place('batch', paths[0])}, "
                f"found {len(leaf)}"
            )
    return len(leaves[0]) if leaves else 0


def _taker(leaf: Any) -> Callable[[Array], Any]:
    """The function that gives some rows of a leaf."""
    if isinstance(leaf, np.ndarray):
        return (lambda rows: own_objects([leaf[rows]])[0]) if leaf.dtype.kind == "O" else partial(leaf.take, axis=0)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(leaf, torch.Tensor):
        if leaf.is_cpu and not leaf.requires_grad and str(leaf.dtype) in _SHARED_DTYPES and leaf.is_contiguous():
            array = leaf.numpy(force=True)  # NumPy takes rows in half the time.
            return lambda rows: torch.from_numpy(array.take(rows, 0))
        return lambda rows: leaf.index_select(0, torch.from_numpy(rows).to(leaf.device))
    return leaf.__getitem__  # type: ignore[no-any-return]
