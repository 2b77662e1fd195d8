"""A replay buffer with the interface that code written for OmniSafe expects."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from lookback.arguments import integer, number, optional_module, shown
from lookback.commits import commit
from lookback.items.layout import Layout, layout_of_space, split_item
from lookback.items.spaces import Space, check_space, space_at
from lookback.items.steps import StepCheck
from lookback.items.structure import flatten
from lookback.items.values import as_numbers
from lookback.memory import check_memory
from lookback.processes import ProcessGenerator
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores

__all__ = ["VectorOffPolicyBuffer"]


class VectorOffPolicyBuffer:
    """The newest `size` steps of each of `num_envs` envs, as torch tensors on `device`.

    `data[key]` has shape `(size, num_envs, ...)`. The stored reward is `reward - penalty_coefficient * cost`. Draws
    follow `torch.manual_seed` as of construction, and leave torch's own generator alone.
    """

    def __init__(
        self,
        obs_space: Space,
        act_space: Space,
        size: int,
        batch_size: int,
        num_envs: int,
        penalty_coefficient: float = 0.0,
        device: Any = "cpu",
    ) -> None:
        self._torch = optional_module("torch")
        self._max_size = integer(size, "size", 1)
        self._batch_size = integer(batch_size, "batch_size", 1)
        self._num_envs = integer(num_envs, "num_envs", 1)
        self._device = self._torch.device(device)
        self._penalty = number(penalty_coefficient, "penalty_coefficient", -math.inf, math.inf)
        self._generator = ProcessGenerator(np.random.default_rng(self._torch.initial_seed()))
        self._count = 0
        self._check = StepCheck(self._num_envs, {})
        self._fields = FieldStores({})  # Stores of no rows: they check what is stored, as in ReplayBuffer.
        self.data: dict[str, Any] = {}
        self._add("obs", _layout(obs_space, "obs_space"))
        self._add("act", _layout(act_space, "act_space"))
        for name in ("reward", "cost", "done"):
            self.add_field(name, (), np.float32)
        self._add("next_obs", self._fields.stores["obs"].layout)

    @property
    def size(self) -> int:
        """The steps stored per env."""
        return min(self._count, self._max_size)

    @property
    def max_size(self) -> int:
        """The most steps stored per env."""
        return self._max_size

    @property
    def batch_size(self) -> int:
        """The rows per env that `sample_batch` gives by default."""
        return self._batch_size

    @property
    def num_envs(self) -> int:
        """The number of envs."""
        return self._num_envs

    @property
    def device(self) -> Any:
        """Where the tensors are."""
        return self._device

    def add_field(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Add a key, with a torch or NumPy dtype. Steps already stored read as zeros."""
        if name in self.data:
            raise ValueError(f"the field {name!r} exists already")
        torch = self._torch
        blank = torch.zeros(tuple(shape), dtype=dtype) if isinstance(dtype, torch.dtype) else np.zeros(shape, dtype)
        self._add(name, split_item(blank, None, name)[0], dtype if isinstance(dtype, torch.dtype) else None)

    def store(self, **data: Any) -> None:
        """Store one step of every env, as OmniSafe does: one value may stand for all envs, and keys may be left out."""
        stores = self._fields.stores
        for key in data:
            if key not in stores:
                raise ValueError(f"the key {key!r} is unknown: expected some of {list(stores)}")
        data = {key: self._for_each_env(key, value) for key, value in data.items()}
        steps = self._check.checked(data, self._fields)
        if self._penalty and "reward" in data and "cost" in data:
            reward, cost = (steps.leaves[name][0].astype(float) for name in ("reward", "cost"))
            steps = self._check.checked(data | {"reward": reward - self._penalty * cost}, self._fields)
        leaves = self._fields.fitted(steps, lambda name, layout: stores[name])[1]
        writes = [
            partial(tensor.__setitem__, self._count % self._max_size, self._torch.from_numpy(leaf.astype(dtype)))
            for name in leaves
            for tensor, leaf, dtype in zip(self._tensors(name), leaves[name], stores[name].layout.dtypes, strict=True)
        ]
        commit(*writes, partial(setattr, self, "_count", self._count + 1))

    def sample_batch(self, batch_size: int | None = None) -> dict[str, Any]:
        """`batch_size` random steps of every env. Row i is of env i mod `num_envs`."""
        count = self._batch_size if batch_size is None else integer(batch_size, "batch_size", 1)
        if not self._count:
            raise ValueError("the buffer is empty; store steps first")
        row_bytes = sum(store.layout.item_bytes for store in self._fields.stores.values())
        check_memory(count * self._num_envs * row_bytes, f"a batch of {count:,} steps of each env")
        steps = self._generator.get().integers(self.size, size=(count, self._num_envs))
        rows = self._torch.from_numpy((steps * self._num_envs + np.arange(self._num_envs)).ravel()).to(self._device)
        return {
            name: store.layout.build([tensor.flatten(0, 1)[rows] for tensor in self._tensors(name)])
            for name, store in self._fields.stores.items()
        }

    def __len__(self) -> int:
        return self.size

    def _add(self, name: str, layout: Layout, dtype: Any = None) -> None:
        if layout.has_objects:
            raise ValueError(f"{name}: expected numbers of a fixed shape, found {layout}")
        blanks = [self._torch.from_numpy(array) for array in layout.allocate(0)]
        shape = (self._max_size, self._num_envs)
        tensors = [blank.new_zeros(shape + blank.shape[1:], dtype=dtype, device=self._device) for blank in blanks]
        fields = self._fields.replaced({name: ArrayStore.zeros(layout.as_arrays, 0)}, declared=True)
        commit(partial(self.data.__setitem__, name, layout.build(tensors)), partial(setattr, self, "_fields", fields))

    def _for_each_env(self, key: str, value: Any) -> Any:
        """A value whose leaves that are one number, one item or one row are repeated for all envs."""
        layout = self._fields.stores[key].layout
        leaves = flatten(layout.structure, value, key)
        for index, (_, shape, _) in enumerate(layout.leaves):
            numbers = as_numbers(leaves[index])
            if numbers is not None and numbers.shape in ((), shape, (1, *shape)):
                leaves[index] = np.broadcast_to(numbers, (self._num_envs, *shape))
        return layout.build(leaves)

    def _tensors(self, name: str) -> list[Any]:
        return flatten(self._fields.stores[name].layout.structure, self.data[name], name)


def _layout(space: Space, name: str) -> Layout:
    """The layout of a space's items. Box leaves are float32, as in OmniSafe."""
    if check_space(space, name) is None:
        raise TypeError(f"{name}: expected a Gymnasium space, found {shown(space)}")
    layout = layout_of_space(space)
    is_box = [isinstance(space_at(space, path), Box) for path in layout.paths]
    return layout.with_dtypes(
        [np.dtype("f4") if box else leaf.dtype for box, leaf in zip(is_box, layout.leaves, strict=True)]
    )
