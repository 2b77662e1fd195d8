"""`ReplayBuffer`: a ring, its writers, and a random generator."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from lookback.arguments import flag, integer, is_integer, number, shown
from lookback.batches.across import sequences_read
from lookback.batches.columns import Column
from lookback.batches.draws import generator_from, sampled
from lookback.batches.hindsight import Hindsight, sampling_read
from lookback.batches.ids import check_ends, check_known, checked_ids, fetched, stored_ids
from lookback.batches.keys import layout_in, store_named
from lookback.batches.read import Read
from lookback.batches.source import Batch, Ids, Numbers, Offsets, Pad, Seed
from lookback.batches.statistics import statistics_of
from lookback.batches.tables import Outline, table_of
from lookback.batches.transitions import Transitions
from lookback.commits import Guard, all_locked, commit
from lookback.episodes.episode import new_id
from lookback.episodes.selection import AnyEpisodes
from lookback.episodes.single import SingleAgentEpisode
from lookback.items import spaces
from lookback.items.columns import column_keys, completions, read_only
from lookback.items.layout import Layout, layout_of_item, layout_of_space
from lookback.items.ragged import RaggedSpec
from lookback.items.spaces import Ragged, Space
from lookback.items.steps import FLAGS, check_extra_names
from lookback.items.trees import map_leaves
from lookback.items.values import NUMERIC_KINDS, Array, as_one_object, copy_value, equal
from lookback.packed.contents import Contents
from lookback.processes import ProcessGenerator
from lookback.replay.chunks import AddChunks, arrivals_of, masses_of
from lookback.replay.contents import contents_in, outline_of, ring_view
from lookback.replay.frozen import FrozenRows
from lookback.replay.priorities import checked_masses
from lookback.replay.ring import BYTES_OF_LINKS, Ring, allocated
from lookback.replay.ring_state import (
    check_ring_state,
    contents_of,
    frozen_state_of_ring,
    restored_ring,
    same_observations,
    state_of_ring,
)
from lookback.replay.segments import Segment, Segments
from lookback.replay.updates import ids_of_any_shape, plan_update
from lookback.replay.writer import StepWriter
from lookback.states import Stateful, restored
from lookback.storage.compressed import lz4_block
from lookback.text import counted, printable, some_of

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_MOST_FIELDS_SHOWN = 8


def _reads(method: Method) -> Method:
    """Mark a method that reads the buffer. Other threads and signal handlers see no write half done."""

    @wraps(method)
    def call(self: ReplayBuffer, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard.read(partial(method, **kwargs) if kwargs else method, self, *args)

    return cast(Method, call)


def _writes(method: Method) -> Method:
    """Mark a method that changes the buffer."""

    @wraps(method)
    def call(self: ReplayBuffer, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard.write(partial(method, **kwargs) if kwargs else method, self, *args)

    return cast(Method, call)


class ReplayBuffer(Stateful):
    """The newest `capacity` steps, each stored once. N-step returns, stacks and sequences are worked out when read.

    Threads may share it: each call is atomic. A signal handler may read and save it.
    In a child process it draws other batches than in the parent.

    Args:
        observation_space, action_space: They fix shapes and dtypes. Without them, the first step stored does.
        num_envs: With it, each argument of `add_step` has a leading env axis.
        alpha: Above 0, a step is drawn in proportion to its priority to this power.
        seed: The same seed and calls give the same batches.
        compress: Whether to keep observation leaves of 1 kB or more compressed, losslessly.

    >>> replay = ReplayBuffer(100, seed=0)
    >>> replay.add_step(0, 1, 1.0, 1, False, False)
    >>> replay.add_step(1, 1, 2.0, 2, False, True)
    >>> batch = replay.get([0], n_step=3, gamma=0.5)
    >>> [batch[key].item() for key in ("reward", "discount", "next_obs")]
    [2.0, 0.25, 2]
    """

    __slots__ = ("_alpha", "_generator", "_guard", "_name", "_ring", "_segments", "_spaces", "_writer")

    def __init__(
        self,
        capacity: int,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        num_envs: int | None = None,
        alpha: float = 0.0,
        seed: int | None = None,
        compress: bool = False,
    ) -> None:
        self._alpha = number(alpha, "alpha", most=math.inf)
        self._spaces = {
            "obs": spaces.check_space(observation_space, "observation_space"),
            "action": spaces.check_space(action_space, "action_space"),
        }
        self._generator = ProcessGenerator(np.random.default_rng(None if seed is None else integer(seed, "seed")))
        self._guard = Guard("a replay buffer", is_shared=True)
        capacity = integer(capacity, "capacity", 1)
        self._ring = allocated(partial(Ring, capacity, self._alpha), capacity, capacity * BYTES_OF_LINKS, "its links")
        self._ring.compress = flag(compress, "compress")
        if compress:
            lz4_block()
        for name, space in self._spaces.items():
            if space is not None:
                self._declare(name, layout_of_space(space))
        self._writer = StepWriter(None if num_envs is None else integer(num_envs, "num_envs", 1), self._spaces)
        self._segments = Segments()
        self._name = new_id()  # Episodes that came step by step get their ids from it.

    @property
    def capacity(self) -> int:
        """How many steps it holds at most."""
        return self._ring.capacity

    @property
    def observation_space(self) -> Space | None:
        """The space of one env's observations, if one was given."""
        return self._spaces["obs"]

    @property
    def action_space(self) -> Space | None:
        """The space of one env's actions, if one was given."""
        return self._spaces["action"]

    @property
    def num_envs(self) -> int | None:
        """The number of envs in a call of `add_step`; None if its values have no env axis."""
        return self._writer.num_envs

    @property
    def alpha(self) -> float:
        """The power of the priorities; 0 for uniform draws."""
        return self._alpha

    @property
    def compress(self) -> bool:
        """Whether large leaves of observations are kept compressed."""
        return self._ring.compress

    @property
    @_reads
    def nbytes(self) -> int:
        """The size of its arrays, which are allocated for the whole capacity, and of its compressed observations."""
        expected = self._writer.expected
        return self._ring.nbytes + (0 if expected is None else expected.nbytes)

    @_writes
    def add(self, episodes: AnyEpisodes, *, priorities: Numbers | None = None) -> Array:
        """Store the steps of one episode or of many. A chunk continues the earlier chunk with its id.

        Args:
            priorities: One for each step. By default, each gets the highest so far.

        Returns:
            The id of each step, in the order given. It is -1 for a step that is not stored: one whose next observation
            is unknown, unless it terminated, and one that the later steps of this call would evict.
        """
        arrivals = arrivals_of(episodes, None)
        masses = None if priorities is None else masses_of(arrivals, priorities, self._alpha)
        plan = AddChunks(self._ring, self._segments, arrivals, masses)
        commit(plan.write)
        return plan.ids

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

        Raises:
            ValueError: If the steps show that a loop stores its resets, or never passes `next_obs` on as `obs`.
        """
        values = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
            **fields,
        }
        self._guard.write(self._add_step, values, mask, first)

    @_writes
    def add_field(self, name: str, shape: int | tuple[int | None, ...] = (), dtype: DTypeLike = np.float32) -> None:
        """Declare an extra field, which every later step must have. Steps already stored read as zeros.

        With None as the first entry of `shape`, the field is ragged: that length varies, and is 0 for those steps.
        """
        check_extra_names([name])
        if name in self._ring.stores:
            raise ValueError(f"the field {name!r} exists already")
        if np.dtype(dtype).kind not in NUMERIC_KINDS:
            raise TypeError(f"dtype: expected a numeric one, found {np.dtype(dtype)}")
        given = list(shape) if isinstance(shape, Iterable) else [shape]
        is_ragged = bool(given) and given[0] is None
        sizes = tuple(integer(size, "shape") for size in given[is_ragged:])
        if not is_ragged:
            return self._declare(name, layout_of_item(np.zeros(sizes, dtype)))
        ring, spec = self._ring, RaggedSpec(np.dtype(dtype), sizes)
        store = ring.new_store(name, layout_of_space(Ragged()))
        store.put(slice(ring.size), [spec.leaf([()], name)])
        ring.fields, ring.ragged = ring.fields.replaced({name: store}, declared=True), ring.ragged | {name: spec}

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: Pad = "zeros",
        beta: float = 0.4,
        keys: Iterable[str] | None = None,
        offsets: Mapping[str, Offsets] | None = None,
        hindsight: Hindsight | None = None,
        rng: Seed = None,
    ) -> Batch:
        """Draw transitions, with replacement. The target is always `reward + discount * V(next_obs)`.

        Args:
            n_step: The most steps that a transition spans. It stops at its episode's end or newest step.
            summed: Extra fields to sum as the reward is. The others are the first step's.
            stack, pad: If `stack` is above 1, observations are the `window(stack, pad=pad)` that the actor saw.
            beta: The exponent of the importance weights, which come as `weight`.
            keys: The data to read, which may include `t`, `episode` and `step_id`. By default, all fields.
            offsets: As in `{"action": range(16)}`, keys to give at t + k for each k. `valid` says which are real.
            hindsight: Gives some rows a goal that their episode reached, with the rewards that follow.
            rng: A NumPy generator or a seed, to draw with in place of the buffer's own.
        """
        read = sampling_read(hindsight, n_step, gamma, summed, stack, pad, keys, offsets)
        return self._guard.read(self._sample, read, batch_size, beta, rng)

    @_reads
    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        full: bool = False,
        across: bool = False,
        stack: int = 1,
        pad: Pad = "zeros",
        beta: float = 0.4,
        keys: Iterable[str] | None = None,
        rng: Seed = None,
    ) -> Batch:
        """Draw steps, each with those around it, in the form of `sequences`.

        Args:
            full: Draw only steps that have `length` steps from them on. Rows then seldom hold the end of an episode.
            across: Fill each row by going on into the next episode. `first` says where one begins.
        """
        return self._sample(sequences_read(length, burn_in, full, across, stack, pad, keys), batch_size, beta, rng)

    @_reads
    def get(
        self,
        ids: Ids,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: Pad = "zeros",
        keys: Iterable[str] | None = None,
        offsets: Mapping[str, Offsets] | None = None,
    ) -> Batch:
        """The transitions from these steps, as `sample` gives them less `weight`. An evicted id is a `KeyError`."""
        read = Transitions(n_step, gamma, summed, stack, pad, keys, offsets)
        checked = stored_ids(ids, self._ring.stored)
        return fetched(self._filled_ring(), read, checked)

    @_writes
    def update_priorities(self, ids: Ids, priorities: Numbers) -> None:
        """Set the priorities of these steps, such as their absolute TD errors.

        An id of -1 or of an evicted step is passed over.
        """
        check_ends(ids, self._ring.stored, evicted_too=True)
        checked = checked_ids(ids)
        self._set_masses(checked, checked_masses(priorities, len(checked), self._alpha))

    @_writes
    def update(self, ids: int | Numbers, /, **fields: Any) -> None:
        """Write the `reward` or extra fields of stored steps, such as a recurrent state where `step_id` says.

        Each value has the shape of `ids`, and then the field's. An id of -1 or of an evicted step is passed over, and
        of one that is repeated the last value counts.
        """
        check_ends(ids, self._ring.stored, evicted_too=True)
        commit(plan_update(self._ring, ids_of_any_shape(ids), fields))

    @_reads
    def ids(self) -> Array:
        """The ids of the stored steps, oldest first. An id is a step's serial number, and is never reused."""
        return np.arange(self._ring.oldest, self._ring.count)

    @_reads
    def episodes(self) -> list[SingleAgentEpisode]:
        """The stored steps as finalized episodes, or as chunks where the start is gone. They have no infos."""
        return list(self._packed().each_episode())

    @_reads
    def statistics(self, key: str, *, quantiles: Sequence[float] | Array = ()) -> dict[str, Any]:
        """The `mean`, `std`, `min`, `max` and `quantiles` of one key over all steps, each nested as the key is."""
        return statistics_of(self._ring, key, quantiles)

    @_reads
    def table(self, per: Literal["step", "episode"] = "step") -> dict[str, Array]:
        """A dict of flat columns with a row per step or per episode, for pandas, polars or pyarrow."""
        return table_of(self._ring, per, self._outline)

    @_reads
    def fork(self) -> ReplayBuffer:
        """An independent equal, which draws the same batches."""
        return self._fork_with_attributes()

    @_reads
    def keys(self) -> list[str]:
        """The keys of the columns that `replay[key]` gives. Paths into them, `t`, `episode` and `step_id` work too."""
        return column_keys(self._ring.stores) if "obs" in self._ring.stores else []

    @_reads
    def _ipython_key_completions_(self) -> list[str]:
        return completions(self.keys(), partial(layout_in, self._ring))

    @_reads
    def __len__(self) -> int:
        return self._ring.size

    @overload
    def __getitem__(self, key: int | np.integer[Any] | slice) -> Batch: ...
    @overload
    def __getitem__(self, key: str) -> Any: ...
    @_reads
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            ids = self._ring.stored[key]
            return self.get(np.arange(ids.start, ids.stop, ids.step))
        if is_integer(key):
            if not -len(self) <= key < len(self):
                raise IndexError(f"index {key} is out of range for {counted(len(self), 'step')}; for an id, call get")
            return map_leaves(lambda column: column[0], self.get([self._ring.stored[int(key)]]))
        if not isinstance(key, str):
            raise TypeError(f"expected a key, an index or a slice, found {shown(key)}; for steps by id, call get")
        column = Column(self._ring, key)
        return read_only(column.layout, column.leaves())

    @_reads
    def __contains__(self, key: object) -> bool:
        """Whether its steps have this key or path."""
        return store_named(self._ring, key) is not None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return as_one_object(self, dtype)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplayBuffer):
            return NotImplemented
        return all_locked([self._guard.lock, other._guard.lock], partial(self._equals, other))

    @_reads
    def __repr__(self) -> str:
        fields = [f"{name}={store.layout}" for name, store in self._ring.stores.items() if name not in FLAGS]
        listed = printable(", ".join(some_of(fields, _MOST_FIELDS_SHOWN))) or "no fields"
        return f"ReplayBuffer(len={len(self)}, capacity={self.capacity}, alpha={self._alpha:g}, {listed})"

    @_reads
    def _repr_html_(self) -> str:
        return ring_view(self._ring).html([repr(self)])

    @_reads
    def __reduce__(self) -> tuple[Any, ...]:
        # The ring overwrites its rows, so it can share them neither with the pickler nor with what that reads.
        function, (cls, state, _), attributes = super().__reduce__()
        return function, (cls, copy_value(state, keep_objects=True), True), attributes

    @_reads
    def _fork(self, share: bool) -> ReplayBuffer:
        return restored(type(self), self._state(False), True)

    def _add_step(self, values: dict[str, Any], mask: Any, first: Any) -> None:
        self._writer.add_step(self._ring, values, mask, first)

    def _plan_add(self, episodes: Any, agents: Container[Any] | None = None) -> AddChunks:
        """What `add` would do; of multi-agent episodes, with only these agents."""
        return AddChunks(self._ring, self._segments, arrivals_of(episodes, agents))

    def _set_masses(self, ids: Array, masses: Array) -> None:
        """Set the priorities, to the power alpha, of those of these steps that are still stored."""
        ring = self._ring
        if check_known(ids, ring.stored, evicted_too=True) < ring.oldest:
            masses, ids = masses[ids >= ring.oldest], ids[ids >= ring.oldest]
        if ring.priorities is not None and len(ids):
            commit(partial(ring.priorities.set, ids % ring.capacity, masses))

    def _trust_steps(self) -> None:
        """Have `add_step` look for no mistakes, as the caller is a bridge whose library's loop makes none."""
        self._writer.suspicions = None

    @_reads
    def _mark(self) -> tuple[str, int]:
        """What tells it from other buffers, and from itself at other times: its name, and the steps ever added."""
        return self._name, self._ring.count

    def _packed(self) -> Contents:
        """Its steps as packed episodes, with nothing copied. They hold until it changes."""
        return contents_in(self._ring, self._outline(), self._spaces)

    def _declare(self, name: Any, layout: Layout) -> None:
        ring = self._ring
        ring.fields = ring.fields.replaced({name: ring.new_store(name, layout)}, declared=True)

    def _filled_ring(self) -> Ring:
        if not self._ring.count:
            raise ValueError("the replay buffer is empty; add steps first")
        return self._ring

    def _outline(self) -> Outline:
        return outline_of(self._ring, self._segments, self._name)

    def _sample(self, read: Read, batch_size: int, beta: float, rng: Seed) -> Batch:
        count = integer(batch_size, "batch_size", 1)
        beta = number(beta, "beta", most=math.inf)
        generator = self._generator.get() if rng is None else generator_from(rng)
        return sampled(self._filled_ring(), read, count, generator, beta)

    def _equals(self, other: ReplayBuffer) -> bool:
        is_alike = self._spaces == other._spaces and equal(self._contents(), other._contents())
        return is_alike and same_observations(self._ring, other._ring)

    @_reads
    def _contents(self) -> dict[str, Any]:
        """Its state, less the names that it has made up and what it suspects of its caller."""
        state = self._state_around(contents_of(self._ring))
        del state["name"], state["lanes"]["episodes"], state["lanes"]["suspicions"]
        return state

    def _state_around(self, ring: dict[str, Any]) -> dict[str, Any]:
        return {
            "capacity": self.capacity,
            "alpha": self._alpha,
            "num_envs": self.num_envs,
            "name": self._name,
            "generator": self._generator.state(),
            "ring": ring,
            "lanes": self._writer.state(),
            "runs": [segment.state() for segment in self._segments.stored(self._ring.oldest)],
            **({"compress": True} if self.compress else {}),
        }

    def _spaces_in_state(self) -> dict[str, Space | None]:
        return {"observation_space": self.observation_space, "action_space": self.action_space}

    @_reads
    def _state(self, copy: bool) -> dict[str, Any]:
        state = self._state_around(state_of_ring(self._ring))
        given = self._spaces_in_state()
        if not copy:
            return state | given
        return copy_value(state) | {name: spaces.to_plain(space) for name, space in given.items()}  # type: ignore[no-any-return]

    @_reads
    def _frozen(self, rows: FrozenRows) -> Callable[[], dict[str, Any]]:
        """A function that gives the state to save as it is now, for as long as `rows` lives."""
        given = self._spaces_in_state()
        around, ring = copy_value(self._state_around({})), frozen_state_of_ring(self._ring, rows)
        return lambda: around | {"ring": ring()} | given

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._restore_settings(state)
        self._ring = ring = restored_ring(integer(state["capacity"], "capacity", 1), self._alpha, state["ring"], copy)
        ring.compress = flag(state.get("compress", False), "compress")
        obs = ring.fields.layout_of("obs")
        self._writer = StepWriter.restored(state["lanes"], state["num_envs"], ring.count, obs, self._spaces)
        if "episodes" not in state["lanes"]:
            self._writer.number_episodes(ring)

    def _inspect(self, state: Mapping[str, Any]) -> None:
        self._restore_settings(state)
        layouts = check_ring_state(integer(state["capacity"], "capacity", 1), state["ring"])
        StepWriter.restored(state["lanes"], state["num_envs"], state["ring"]["count"], layouts.get("obs"), self._spaces)

    def _restore_settings(self, state: Mapping[str, Any]) -> None:
        self._alpha = number(state["alpha"], "alpha", most=math.inf)
        self._name = state["name"]
        self._spaces = {
            "obs": spaces.from_plain(state["observation_space"]),
            "action": spaces.from_plain(state["action_space"]),
        }
        self._generator = ProcessGenerator.from_state(state["generator"])
        self._guard = Guard("a replay buffer", is_shared=True)
        self._segments = Segments(Segment.restored(copy_value(segment)) for segment in state["runs"])

    @_writes
    def _become(self, other: Stateful) -> None:
        cast(ReplayBuffer, other)._guard = self._guard  # Other threads may be waiting for it.
        super()._become(other)
