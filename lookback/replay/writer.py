"""Writers, which add the steps of some envs to a ring, each to the episode that its env is in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import integer, integer_array, shown
from lookback.batches.source import LOST, START
from lookback.commits import Write, commit
from lookback.items.layout import Layout
from lookback.items.spaces import Space
from lookback.items.steps import Leaves, StepCheck
from lookback.items.values import Array, as_numbers, equal
from lookback.memory import check_memory
from lookback.replay.append import Append, PackedAppend, StepAppend
from lookback.replay.mistakes import Suspicions
from lookback.replay.ring import Ring
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores
from lookback.storage.store import Rows

_BYTES_PER_ENV = 32
_ALL = slice(None)


class Writer:
    """Where each env of one writer goes on in a ring. `add_step` has one, and so has each collector.

    In the methods, `envs` is None for all envs, and `fields` and `leaves` are from `Ring.fitted`.

    Attributes:
        last: The id of each env's newest step; START if it has no running episode, and LOST if that step is gone.
        episodes: The number of each env's episode, if it has one.
    """

    def __init__(self, num_envs: int) -> None:
        check_memory(num_envs * _BYTES_PER_ENV, f"num_envs={num_envs:,}")
        self.last = np.full(num_envs, START)
        self.episodes = np.zeros(num_envs, np.int64)

    def plan_step(
        self, ring: Ring, fields: FieldStores, leaves: Leaves, envs: Array | None, t: Array, ends: Array | None
    ) -> WriterPlan:
        """One step of each of these envs.

        Args:
            t: Each step's time in its episode.
            ends: Which of the steps end their episodes, if any do.
        """
        before, episodes = (self.last, self.episodes) if envs is None else (self.last[envs], self.episodes[envs])
        append = StepAppend(ring, fields, leaves, before, t, episodes)
        return WriterPlan(self, append, envs, _with_ends(append.ids, ends), append.episodes)

    def plan_calls(
        self, ring: Ring, fields: FieldStores, leaves: Leaves, envs: Array | None, lengths: Array
    ) -> WriterPlan:
        """What `plan_step` does for each of several calls in turn.

        Args:
            leaves: A row for each step, by call and then by env.
            lengths: For each call and env, the steps of the episode up to this one; 0 where there is no step.
        """
        last, episodes = (self.last, self.episodes) if envs is None else (self.last[envs], self.episodes[envs])
        is_step, is_end = lengths > 0, leaves["terminated"][0] | leaves["truncated"][0]
        ids = is_step.cumsum().reshape(lengths.shape) + (ring.count - 1)
        before = np.where(lengths > 1, np.concatenate([last[None], ids[:-1]]), START)
        episodes = np.maximum.accumulate(np.where(before < 0, ids, episodes), 0)  # Later ones have greater ids.
        goes_on = is_step[-1].copy()
        newest = ids[-1, goes_on] - ring.count
        goes_on[goes_on] = ~is_end[newest]
        is_followed = np.concatenate([lengths[1:] > 1, np.zeros_like(is_step[:1])])
        ends = (~is_followed[is_step]).nonzero()[0]
        leaves = leaves | {"next_obs": [leaf.take(ends, 0) for leaf in leaves["next_obs"]]}
        append = PackedAppend(ring, fields, leaves, before[is_step], lengths[is_step] - 1, episodes[is_step], ends)
        return WriterPlan(self, append, envs, np.where(goes_on, ids[-1], START), episodes[-1])

    def plan_no_steps(self, envs: Array | None) -> Write:
        """Calls of these envs that leave nothing to store, and leave each with no running episode."""
        last = self.last.copy()
        last[_ALL if envs is None else envs] = START
        return partial(setattr, self, "last", last)

    def lose_links(self, envs: Array | bool = True) -> None:
        """The running episodes of the envs in this mask go on without the steps that `last` names."""
        self.episodes = np.where(envs, 0, self.episodes)
        self.last = np.where(envs & (self.last != START), LOST, self.last)


class WriterPlan:
    """Some steps on their way into a ring, and where the writer's `envs` stand after them."""

    __slots__ = ("append", "envs", "episodes", "last", "writer")

    def __init__(self, writer: Writer, append: Append, envs: Array | None, last: Array, episodes: Array) -> None:
        self.writer = writer
        self.append = append
        self.envs = envs
        self.last = last
        self.episodes = episodes

    def write(self) -> None:
        writer, envs = self.writer, self.envs
        self.append.write()
        if envs is None:
            writer.last, writer.episodes = self.last, self.episodes
        else:
            writer.last[envs], writer.episodes[envs] = self.last, self.episodes


def _with_ends(values: Array, ends: Array | None, at_end: int = START) -> Array:
    """A copy of a value for each step, with another where it ends its episode; or the same array, if none does."""
    if ends is None:
        return values
    result = values.copy()
    result[ends] = at_end
    return result


class StepWriter(Writer):
    """The writer of `add_step`, which is not told where episodes start.

    Attributes:
        t: The steps so far in each env's episode.
        expected: Each env's last `next_obs`, as stored. An episode goes on if the next `obs` is the same.
        suspicions: What suggests a mistake in the loop; None for a caller who is known to make none.
    """

    def __init__(self, num_envs: int | None, spaces: Mapping[str, Space | None]) -> None:
        super().__init__(num_envs or 1)
        self.num_envs = num_envs
        self.t = np.zeros(num_envs or 1, np.int64)
        self.expected: ArrayStore | None = None
        self.suspicions: Suspicions | None = Suspicions.at_start(len(self.t))
        self._check = StepCheck(num_envs, {**spaces, "next_obs": spaces["obs"]})

    def add_step(self, ring: Ring, values: dict[Any, Any], mask: Any, first: Any) -> None:
        """Add the fields as the user gave them."""
        envs = None if mask is None else self._flags(mask, "mask").nonzero()[0]
        try:
            steps = self._check.checked(values, ring.fields)
            fields, leaves = ring.fitted(steps if envs is None else steps.chosen(envs))
        except ValueError as error:
            raise self._with_hint(error, values["terminated"]) from None
        if envs is not None and not len(envs):
            return
        rows: Rows = _ALL if envs is None else envs
        expected, starts = self._compared(fields.stores["obs"].layout, leaves["obs"], envs)
        before, t, suspicions = self.last[rows], self.t[rows], self.suspicions
        if suspicions is not None and suspicions.resets is not None and (mask is not None or first is not None):
            suspicions = suspicions._replace(resets=None)
        if first is not None:
            starts = self._announced(first, starts, rows)
        elif suspicions is not None and self.expected is not None and (starts is not None or suspicions.are_open):
            has_ended = before == START
            moves = _differs(leaves["next_obs"], leaves["obs"]) if np.count_nonzero(has_ended) else None
            suspicions = suspicions.after_call(has_ended, starts, leaves["reward"][0], moves)
        if starts is not None:
            before, t = np.where(starts, START, before), np.where(starts, 0, t)

        ended = np.logical_or(leaves["terminated"][0], leaves["truncated"][0])  # They may be 0 and 1 of any dtype.
        ends = ended if np.count_nonzero(ended) else None
        append = StepAppend(ring, fields, leaves, before, t, self.episodes[rows])
        plan = WriterPlan(self, append, envs, _with_ends(append.ids, ends), append.episodes)
        next_t = _with_ends(t + 1, ends, 0)

        def write() -> None:
            plan.write()
            expected.put(rows, leaves["next_obs"])
            if envs is None:
                self.t = next_t
            else:
                self.t[envs] = next_t
            self.expected = expected
            self.suspicions = suspicions

        commit(write)

    def state(self) -> dict[str, Any]:
        """The `lanes` of a replay buffer's state."""
        expected, suspicions = self.expected, self.suspicions
        return {
            "last": self.last,
            "t": self.t,
            "episodes": self.episodes,
            "next_obs": None if expected is None else expected.layout.build(expected.leaves()),
            "suspicions": suspicions and {"resets": suspicions.resets, "restarts": suspicions.restarts},
        }

    @staticmethod
    def restored(
        state: Mapping[str, Any], num_envs: Any, count: int, obs: Layout | None, spaces: Mapping[str, Space | None]
    ) -> StepWriter:
        """The writer of a state, for a ring that has had `count` steps, with observations in this layout."""
        num_envs = None if num_envs is None else integer(num_envs, "num_envs", 1)
        envs = num_envs or 1
        last, t = (np.array(integer_array(state[name], name)) for name in ("last", "t"))
        episodes = np.array(integer_array(state.get("episodes", last), "episodes"))
        if not len(last) == len(t) == len(episodes) == envs or ((last < START) | (last >= count)).any():
            raise ValueError(f"expected the newest step of each of {envs} envs, found {shown(last)}")
        writer = StepWriter(num_envs, spaces)
        writer.last, writer.t, writer.episodes = last, t, episodes
        if "suspicions" in state:
            writer.suspicions = state["suspicions"] and _restored_suspicions(state["suspicions"], envs)
        elif count:  # An earlier release did not look at the first ends.
            writer.suspicions = Suspicions(None)
        if state["next_obs"] is not None:
            if obs is None:
                raise KeyError("obs")
            leaves = obs.split_batch(state["next_obs"], "next_obs")
            if any(len(leaf) != envs for leaf in leaves):
                raise ValueError(f"next_obs: expected {envs} rows, one per env, found {len(leaves[0])}")
            writer.expected = ArrayStore.zeros(obs, envs)
            writer.expected.put(slice(envs), leaves)
        return writer

    def number_episodes(self, ring: Ring) -> None:
        """Release 0.1 did not number the running episodes, so they take the numbers of their newest steps."""
        is_stored = self.last >= ring.oldest
        self.episodes[is_stored] = ring.episodes[self.last[is_stored] % ring.capacity]

    def _compared(self, layout: Layout, obs: list[Array], envs: Array | None) -> tuple[ArrayStore, Array | None]:
        """`expected` in the layout that the ring now has, and which of these observations differ from it, if any."""
        if self.expected is None:
            return ArrayStore.zeros(layout, len(self.t)), None
        expected = self.expected if self.expected.layout is layout else self.expected.cast(layout)
        return expected, _differs(obs, expected.view(_ALL) if envs is None else expected.take(envs))

    def _with_hint(self, error: ValueError, terminated: Any) -> ValueError:
        has_env_axis = getattr(terminated, "ndim", 0) > 0
        if self.num_envs is None and has_env_axis:
            return ValueError(f"{error}; for steps of several envs, make the buffer with num_envs=")
        return error

    def _announced(self, first: Any, differs: Array | None, rows: Rows) -> Array:
        """The steps that start an episode, if the others do go on from their envs' last steps."""
        starts: Array = self._flags(first, "first")[rows]
        cannot_go_on = self.last[rows] == START
        if differs is not None:
            cannot_go_on |= differs
        broken = cannot_go_on & ~starts
        if np.count_nonzero(broken):
            env = int(np.arange(len(self.t))[rows][broken.argmax()])
            why = "it has no running episode" if self.last[env] == START else "obs is not its previous next_obs"
            raise ValueError(f"first: expected True for env {env}, because {why}; found False")
        return starts

    def _flags(self, value: Any, name: str) -> Array:
        flags = as_numbers(value)
        if flags is None or flags.dtype != bool or flags.shape not in ((), self.t.shape):
            raise ValueError(f"{name}: expected a boolean for each of {len(self.t)} envs, found {shown(value)}")
        return flags if flags.ndim else np.full(len(self.t), flags)


def _restored_suspicions(state: Mapping[str, Any], envs: int) -> Suspicions:
    resets = None if state["resets"] is None else np.array(integer_array(state["resets"], "resets")).reshape(envs)
    return Suspicions(resets, integer(state["restarts"], "restarts"))


def _differs(obs: list[Array], expected: list[Array]) -> Array | None:
    """Whose `obs` is not its previous `next_obs`, byte for byte; None if nobody's.

    A loop may pass on as `obs` what it has cast for its policy, so two floats are compared in the coarser dtype.
    """
    differs = None
    for index, old in enumerate(expected):
        new = obs[index]
        if new.dtype is not old.dtype:
            is_coarser = new.dtype.kind == old.dtype.kind == "f" and new.itemsize < old.itemsize
            with np.errstate(over="ignore"):
                new, old = (new, old.astype(new.dtype)) if is_coarser else (new.astype(old.dtype), old)
        if old.dtype.hasobject:
            is_other = np.array([not equal(a, b) for a, b in zip(new, old, strict=True)])
        elif (new_bytes := new.tobytes()) == (old_bytes := old.tobytes()):
            continue
        else:
            row = np.dtype((np.void, len(new_bytes) // len(new)))
            is_other = np.frombuffer(new_bytes, row) != np.frombuffer(old_bytes, row)
        differs = is_other if differs is None else differs | is_other
    return differs
