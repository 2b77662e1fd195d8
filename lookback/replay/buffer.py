"""`ReplayBuffer`: a ring, its writers, and a random generator."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lookback.arguments import integer, is_integer, number, shown
from lookback.batches.keys import Batch, check_extra_names
from lookback.buffers.indexing import integer_array
from lookback.episodes.lifecycle import new_id
from lookback.episodes.single import SingleAgentEpisode
from lookback.items import spaces
from lookback.items.layout import layout_of_space, split_item
from lookback.items.spaces import Space
from lookback.items.values import NUMERIC_KINDS, Array, as_numbers, copy_value, equal
from lookback.replay.lanes import Lanes
from lookback.replay.priorities import checked_masses, weights
from lookback.replay.reads import Read, Sequences, Transitions
from lookback.replay.ring import START, Ring
from lookback.replay.runs import Run, Runs, chunks_of, episodes_of
from lookback.replay.tables import new_table
from lookback.states import Stateful, restored


class ReplayBuffer(Stateful):
    """The newest `capacity` steps, each stored once. N-step returns, stacks and sequences are worked out when read.

    Args:
        observation_space, action_space: They fix shapes and dtypes. Without them, the first step stored does.
        num_envs: With it, each argument of `add_step` has a leading env axis.
        alpha: Above 0, a step is drawn in proportion to its priority to this power.
        seed: The same seed and calls give the same batches.

    >>> replay = ReplayBuffer(100, seed=0)
    >>> replay.add_step(0, 1, 1.0, 1, False, False)
    >>> replay.add_step(1, 1, 2.0, 2, False, True)
    >>> batch = replay.get([0], n_step=3, gamma=0.5)
    >>> [batch[key].item() for key in ("reward", "discount", "next_obs")]
    [2.0, 0.25, 2]
    """

    __slots__ = ("_alpha", "_generator", "_lanes", "_name", "_ring", "_runs", "_spaces")

    def __init__(
        self,
        capacity: int,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        num_envs: int | None = None,
        alpha: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self._alpha = number(alpha, "alpha", most=math.inf)
        self._spaces = {
            "obs": spaces.check_space(observation_space, "observation_space"),
            "action": spaces.check_space(action_space, "action_space"),
        }
        self._generator = np.random.default_rng(None if seed is None else integer(seed, "seed"))
        self._ring = ring = Ring(integer(capacity, "capacity", 1), self._alpha)
        for name, space in self._spaces.items():
            if space is not None:
                rows = len(ring.next) if name == "obs" else ring.capacity
                ring.tables[name] = new_table(name, layout_of_space(space), rows, True)
        self._lanes = Lanes(ring, None if num_envs is None else integer(num_envs, "num_envs", 1))
        self._runs = Runs([])
        self._name = new_id()  # Episodes that came step by step get their ids from it.

    @property
    def capacity(self) -> int:
        """How many steps it holds at most."""
        return self._ring.capacity

    @property
    def observation_space(self) -> Space | None:
        """As given."""
        return self._spaces["obs"]

    @property
    def action_space(self) -> Space | None:
        """As given."""
        return self._spaces["action"]

    @property
    def num_envs(self) -> int | None:
        """As given."""
        return self._lanes.count

    @property
    def alpha(self) -> float:
        """As given."""
        return self._alpha

    @property
    def nbytes(self) -> int:
        """The size of its arrays, which are allocated for the whole capacity."""
        return self._ring.nbytes + sum(array.nbytes for array in self._lanes.expected or ())

    def add(self, episodes: Any) -> None:
        """Store the steps of one episode or of many. A chunk continues the earlier chunk with its id."""
        self._runs.add(self._ring, chunks_of(episodes))

    def add_step(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        mask: Any = None,
        first: Any = None,
        **fields: Any,
    ) -> None:
        """Store one step or, with `num_envs`, one for each env.

        Args:
            mask: Which envs to store. Leave out those whose call was a next-step autoreset.
            first: Whether the step starts an episode. By default it does after an end, and where `obs` is not that
                env's previous `next_obs`.
        """
        self._lanes.add(self._ring, obs, action, reward, next_obs, terminated, truncated, fields, mask, first)

    def add_field(self, name: str, shape: int | tuple[int, ...] = (), dtype: DTypeLike = np.float32) -> None:
        """Declare an extra field, which every later step must have. Steps already stored read as zeros."""
        check_extra_names([name])
        if name in self._ring.tables:
            raise ValueError(f"the field {name!r} exists already")
        if np.dtype(dtype).kind not in NUMERIC_KINDS:
            raise TypeError(f"dtype: expected a numeric one, found {np.dtype(dtype)}")
        sizes = [integer(size, "shape") for size in (shape if isinstance(shape, Iterable) else [shape])]
        table = new_table(name, split_item(np.zeros(sizes, dtype), None, name)[0], self.capacity, True)
        self._ring.tables = {**self._ring.tables, name: table}  # A new dict, so that writers check their fields again.

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: str = "zeros",
        beta: float = 0.4,
    ) -> Batch:
        """Draw transitions, with replacement. The target is always `reward + discount * V(next_obs)`.

        Args:
            n_step: The most steps that a transition spans. It stops at its episode's end or newest step.
            summed: Extra fields to sum as the reward is. The others are the first step's.
            stack, pad: If `stack` is above 1, observations are the `window(stack, pad=pad)` that the actor saw.
            beta: The exponent of the importance weights, which come as `weight`.
        """
        return self._sample(Transitions(n_step, gamma, summed, stack, pad), batch_size, beta)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        full: bool = False,
        stack: int = 1,
        pad: str = "zeros",
        beta: float = 0.4,
    ) -> Batch:
        """Draw steps, each with those around it, in the form of `sequences`. With `full`, all have `length` steps."""
        return self._sample(Sequences(length, burn_in, full, stack, pad), batch_size, beta)

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: str = "zeros",
    ) -> Batch:
        """The transitions from these steps, as `sample` gives them less `weight`. An evicted id is a `KeyError`."""
        read, ring, ids = Transitions(n_step, gamma, summed, stack, pad), self._ring, checked_ids(ids)
        self._check_known(ids, ring.oldest)
        self._check_readable(read, len(ids))
        slots = ids % ring.capacity
        allowed = read.allowed(ring, slots)
        if allowed is not None and not allowed.all():
            raise ValueError(f"step {ids[allowed.argmin()]} lacks {read.why_not()}")
        return read.batch(ring, slots) | {"id": ids.copy()}

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of these steps, such as their absolute TD errors. Evicted steps are passed over."""
        ids = checked_ids(ids)
        self._set_masses(ids, checked_masses(priorities, len(ids), self._alpha))

    def ids(self) -> Array:
        """The ids of the stored steps, oldest first. An id is a step's serial number, and is never reused."""
        return np.arange(self._ring.oldest, self._ring.count)

    def episodes(self) -> list[SingleAgentEpisode]:
        """The stored steps as finalized episodes, or as chunks where the start is gone. They have no infos."""
        return episodes_of(self._ring, self._runs, self._name, self._spaces)

    def fork(self) -> ReplayBuffer:
        """An independent equal, which draws the same batches."""
        return restored(type(self), self._state(False), True)

    def __len__(self) -> int:
        return self._ring.size

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplayBuffer):
            return NotImplemented
        mine, theirs = ({**replay._state(False), "name": None} for replay in (self, other))
        return all(mine.pop(key) == theirs.pop(key) for key in ("observation_space", "action_space")) and equal(
            mine, theirs
        )

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={table.layout}" for name, table in list(self._ring.tables.items())[2:10])
        return (
            f"ReplayBuffer(len={len(self)}, capacity={self.capacity}, alpha={self._alpha:g}, {fields or 'no fields'})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        function, (cls, state, _), attributes = super().__reduce__()
        return function, (cls, state, True), attributes  # A ring overwrites its rows, so it cannot share them.

    def _sample(self, read: Read, batch_size: int, beta: float) -> Batch:
        count, beta, ring = integer(batch_size, "batch_size", 1), number(beta, "beta", most=math.inf), self._ring
        self._check_readable(read, count)
        slots = self._draw(count) if read.stack == 1 and type(read) is Transitions else self._draw_allowed(read, count)
        if ring.priorities is None:
            (weight := np.empty(count, np.float32)).fill(1)
        else:
            weight = weights(ring.priorities.masses[slots], beta)
        ids = ring.ids[slots]
        batch = read.batch(ring, slots)
        batch["id"], batch["weight"] = ids, weight
        return batch

    def _draw(self, count: int) -> Array:
        ring = self._ring
        if ring.priorities is None:
            uniform = self._generator.random(count)  # Scaling it is thrice as fast as `integers`.
            uniform *= float(ring.size)
            return uniform.astype(np.int64)
        return np.minimum(ring.priorities.draw(self._generator, count), ring.size - 1)

    def _draw_allowed(self, read: Read, count: int) -> Array:
        undo = self._generator.bit_generator.state  # A call that fails changes nothing, later draws included.
        slots = self._draw(count)
        allowed = read.allowed(self._ring, slots)
        if allowed is None or np.count_nonzero(allowed) == count:
            return slots
        slots, tries = slots[allowed], count
        while len(slots) < count and (tries := 4 * tries) < len(self):  # Beyond that, a list of all is cheaper.
            more = self._draw(tries)
            slots = np.concatenate([slots, more[read.allowed(self._ring, more)]])
        if len(slots) >= count:
            return slots[:count]
        candidates = self._candidates(read)
        if not len(candidates):
            self._generator.bit_generator.state = undo
            raise nothing_to_draw(len(self), read)
        return np.concatenate([slots, self._draw_among(candidates, count - len(slots))])

    def _candidates(self, read: Read) -> Array:
        slots = np.arange(len(self))
        allowed = read.allowed(self._ring, slots)
        return slots if allowed is None else slots[allowed]

    def _draw_among(self, slots: Array, count: int) -> Array:
        masses = self._masses(slots)
        return self._generator.choice(slots, count, p=masses / masses.sum())

    def _masses(self, slots: Array) -> Array:
        return np.ones(len(slots)) if self._ring.priorities is None else self._ring.priorities.masses[slots]

    def _set_masses(self, ids: Array, masses: Array) -> None:
        ring = self._ring
        if self._check_known(ids, 0) < ring.oldest:
            ids, masses = ids[ids >= ring.oldest], masses[ids >= ring.oldest]
        if ring.priorities is not None and len(ids):
            ring.priorities.set(ids % ring.capacity, masses)

    def _check_known(self, ids: Array, oldest: int) -> int:
        """The least of these ids, which must all lie from `oldest` to the newest."""
        if not len(ids):
            return oldest
        ring, least, most = self._ring, int(ids[ids.argmin()]), int(ids[ids.argmax()])
        if least < oldest or most >= ring.count:
            stored = f"steps {ring.oldest} to {ring.count - 1} are" if ring.count else "none is"
            raise KeyError(f"step {least if least < oldest else most} is not stored; {stored}")
        return least

    def _check_readable(self, read: Read, count: int) -> None:
        if not self._ring.count:
            raise ValueError("the replay buffer is empty; add steps first")
        read.check(self._ring, count)

    def _state(self, copy: bool) -> dict[str, Any]:
        self._runs.prune(self._ring)
        lanes, obs = self._lanes, self._ring.tables.get("obs")
        expected = None if lanes.expected is None or obs is None else obs.layout.build(lanes.expected)
        state = {
            "capacity": self.capacity,
            "alpha": self._alpha,
            "num_envs": lanes.count,
            "name": self._name,
            "generator": self._generator.bit_generator.state,
            "ring": self._ring.state(),
            "lanes": {"last": lanes.last, "t": lanes.t, "next_obs": expected},
            "runs": [tuple(run) for run in self._runs.by_last.values()],
        }
        given = {"observation_space": self.observation_space, "action_space": self.action_space}
        return copy_value(state) | {k: spaces.to_plain(v) for k, v in given.items()} if copy else state | given

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._alpha, self._name = number(state["alpha"], "alpha", most=math.inf), state["name"]
        self._spaces = {
            "obs": spaces.from_plain(state["observation_space"]),
            "action": spaces.from_plain(state["action_space"]),
        }
        self._generator = np.random.default_rng(0)
        self._generator.bit_generator.state = state["generator"]
        self._ring = ring = Ring.restored(integer(state["capacity"], "capacity", 1), self._alpha, state["ring"], copy)
        self._runs = Runs([Run(*copy_value(run)) for run in state["runs"]])
        last, t = (np.array(integer_array(state["lanes"][name], name)) for name in ("last", "t"))
        count = None if state["num_envs"] is None else integer(state["num_envs"], "num_envs", 1)
        if not len(last) == len(t) == (count or 1) or ((last < START) | (last >= ring.count)).any():
            raise ValueError(f"expected the newest step of each of {count or 1} envs, found {shown(last)}")
        self._lanes = lanes = Lanes(ring, count)
        lanes.last, lanes.t, expected = last, t, state["lanes"]["next_obs"]
        if expected is not None:
            lanes.expected = [leaf.copy() for leaf in ring.tables["obs"].split(expected, len(t))]


def checked_ids(ids: Any) -> Array:
    if is_integer(ids):
        raise TypeError(f"ids: expected a list or array of ids, found {shown(ids)}")
    tensor = None if isinstance(ids, (np.ndarray, list)) else as_numbers(ids)
    return integer_array(ids if tensor is None else tensor, "ids")


def nothing_to_draw(size: int, read: Read) -> ValueError:
    return ValueError(f"none of the {size} stored steps can be drawn: a step needs {read.why_not()}")
