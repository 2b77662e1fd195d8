"""The replay buffer against a plain list of episodes."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lookback import Hindsight, ReplayBuffer, SingleAgentEpisode
from tests.plain import plain, rows, scramble
from tests.strategies import ENDS

ENVS = 3
WIDE = 125  # So many float64 make a leaf that is compressed.
STACKS = {"stack": st.integers(1, 4), "pad": st.sampled_from(["zeros", "repeat"])}
READS = {"n_step": st.integers(1, 5), **STACKS}


class Episode:
    """Observation t is `base + t`. `ids[t]` is the id of step t, or None if it was never added."""

    def __init__(self, base):
        self.base, self.ids, self.flags = base, [], (False, False)


def observation(number):
    return {"n": np.int64(number), "goal": np.int64(-number), "x": np.full(WIDE, number, np.float64)}


def seen(numbers):
    return {
        "n": numbers,
        "goal": plain(-np.array(numbers)),
        "x": plain(np.repeat(np.array(numbers)[..., None], WIDE, -1)),
    }


class ReplayMachine(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([1, 2, 5, 12, 40]), alpha=st.sampled_from([0, 0.7]), compress=st.booleans())
    def start(self, capacity, alpha, compress):
        self.replay = ReplayBuffer(capacity, num_envs=ENVS, alpha=alpha, seed=0, compress=compress)
        self.capacity = capacity
        self.steps, self.count = [], 0  # An episode and a time for each id.
        self.costs = {}  # By id, those that `update` has set.
        self.lanes, self.writers = [None] * ENVS, [None] * 2

    def current(self, episodes, index, restart):
        if restart or episodes[index] is None or any(episodes[index].flags):
            self.count += 1
            episodes[index] = Episode(100 * self.count)
        return episodes[index]

    def push(self, episode):
        episode.ids.append(len(self.steps))
        self.steps.append((episode, len(episode.ids) - 1))
        return episode.base + len(episode.ids) - 1

    @rule(
        envs=st.lists(
            st.tuples(st.booleans(), st.sampled_from([False] * 4 + [True]), st.just((False, False)) | ENDS),
            min_size=ENVS,
            max_size=ENVS,
        ),
        announce=st.booleans(),
        everyone=st.booleans(),
    )
    def add_step(self, envs, announce, everyone):
        numbers, first, mask = np.zeros(ENVS, int), np.zeros(ENVS, bool), np.array([everyone or env[0] for env in envs])
        for index in np.flatnonzero(mask):
            episode = self.current(self.lanes, index, envs[index][1])
            first[index], numbers[index], episode.flags = not episode.ids, self.push(episode), envs[index][2]
        obs, after = (
            {"n": n, "goal": -n, "x": np.repeat(n[:, None], WIDE, 1).astype(np.float64)} for n in (numbers, numbers + 1)
        )
        step = [obs, numbers.copy(), numbers % 7.0, after, *np.array([env[2] for env in envs]).T]
        self.replay.add_step(
            *step, mask=None if everyone else mask, first=first if announce else None, cost=numbers % 3
        )
        scramble(step)

    @rule(
        chunks=st.lists(
            st.tuples(
                st.integers(0, 1),
                st.sampled_from([0, 1, 1, 2, 3, 15]),
                st.just((False, False)) | ENDS,
                st.sampled_from([0] * 5 + [2]),
            ),
            min_size=1,
            max_size=3,
        )
    )
    def add_chunks(self, chunks):
        episodes = []
        for writer, length, flags, gap in chunks:
            episode = self.current(self.writers, writer, False)
            episode.ids += [None] * gap
            start, episode.flags = len(episode.ids), flags
            numbers = [self.push(episode) for _ in range(length)]
            if not length and gap:
                self.writers[writer] = None
            episodes.append(
                SingleAgentEpisode(
                    episode.base,
                    observations=[observation(episode.base + t) for t in range(start, start + length + 1)],
                    actions=numbers,
                    rewards=[number % 7 for number in numbers],
                    extra_model_outputs={"cost": [number % 3 for number in numbers]},
                    terminated=flags[0],
                    truncated=flags[1],
                    t_started=start,
                    len_lookback_buffer=0,
                )
            )
        self.replay.add(episodes)

    @rule(
        how=st.sampled_from(
            [lambda r: ReplayBuffer.from_state(r.get_state()), copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
        )
    )
    def duplicate(self, how):
        other = how(self.replay)
        assert other == self.replay
        if self.steps:
            assert plain(other.sample(3)) == plain(self.replay.sample(3))
        self.replay = other

    def live(self):
        return range(max(len(self.steps) - self.capacity, 0), len(self.steps))

    def has(self, episode, t):
        return 0 <= t < len(episode.ids) and episode.ids[t] is not None and episode.ids[t] in self.live()

    def has_frames(self, episode, t, stack):
        return all(self.has(episode, before) for before in range(max(t + 1 - stack, 0), t + 1))

    def ahead(self, episode, t, most):
        return next((m for m in range(most) if not self.has(episode, t + m)), most)

    def frames(self, episode, t, stack, pad):
        found = [episode.base + max(at, 0) if at >= 0 or pad == "repeat" else 0 for at in range(t + 1 - stack, t + 1)]
        return found if stack > 1 else found[0]

    def flags(self, episode, t):
        return episode.flags if t == len(episode.ids) - 1 else (False, False)

    def cost(self, episode, t):
        return self.costs.get(episode.ids[t], (episode.base + t) % 3)

    def runs(self):
        """The episode, first time and length of each stretch of stored steps, in the order of their oldest."""
        steps = (self.steps[id_] for id_ in self.live())
        return [(episode, t, self.ahead(episode, t, 10**4)) for episode, t in steps if not self.has(episode, t - 1)]

    def transition(self, id_, n_step, stack, pad):
        episode, t = self.steps[id_]
        m = self.ahead(episode, t, n_step)
        terminated, truncated = self.flags(episode, t + m - 1)
        return {
            "obs": seen(self.frames(episode, t, stack, pad)),
            "action": episode.base + t,
            "reward": sum(0.5**k * ((episode.base + t + k) % 7) for k in range(m)),
            "next_obs": seen(self.frames(episode, t + m, stack, pad)),
            "terminated": terminated,
            "truncated": truncated,
            "cost": sum(0.5**k * self.cost(episode, t + k) for k in range(m)),
            "discount": 0 if terminated else 0.5**m,
            "id": id_,
        }

    @precondition(lambda self: self.steps)
    @rule(**READS)
    def get_and_sample(self, n_step, stack, pad):
        options = {"n_step": n_step, "stack": stack, "pad": pad, "gamma": 0.5, "summed": ["cost"]}
        expected = {
            i: self.transition(i, n_step, stack, pad) for i in self.live() if self.has_frames(*self.steps[i], stack)
        }
        assert rows(self.replay.get(list(expected), **options)) == list(expected.values())
        for id_ in set(self.live()) - set(expected):
            with pytest.raises(ValueError, match="frames before it"):
                self.replay.get([id_], **options)
        if not expected:
            with pytest.raises(ValueError, match="can be drawn"):
                self.replay.sample(4, **options)
            return
        batch = self.replay.sample(8, **options)
        assert rows(batch) == [expected[id_] | {"weight": 1} for id_ in batch["id"]]
        scramble(batch)

    @precondition(lambda self: self.steps)
    @rule(length=st.integers(1, 4), burn_in=st.integers(0, 3), full=st.booleans(), **STACKS)
    def sample_sequences(self, length, burn_in, full, stack, pad):
        steps = {i: self.steps[i] for i in self.live() if self.has_frames(*self.steps[i], stack)}
        steps = {i: step for i, step in steps.items() if not full or self.ahead(*step, length) == length}
        options = {"burn_in": burn_in, "full": full, "stack": stack, "pad": pad}
        if not steps:
            with pytest.raises(ValueError, match="can be drawn"):
                self.replay.sample_sequences(4, length, **options)
            return
        for row in rows(self.replay.sample_sequences(8, length, **options)):
            episode, start = steps[row["id"]]
            stop, times = start + self.ahead(episode, start, length), range(start - burn_in, start + length + 1)
            real = [
                t for t in times if 0 <= t < stop and self.has_frames(episode, max(t, start), max(start - t, 0) + stack)
            ]
            blank = [0] * stack if stack > 1 else 0
            assert row["obs"] == seen(
                [self.frames(episode, t, stack, pad) if t in (*real, stop) else blank for t in times]
            )
            assert row["action"] == [(episode.base + t) * (t in real) for t in times[:-1]]
            assert row["valid"] == [t in real for t in times[:-1]]
            assert row["mask"] == [start <= t < stop for t in times[:-1]]
            assert row["terminated"] == [t in real and self.flags(episode, t)[0] for t in times[:-1]]

    @precondition(lambda self: self.steps)
    @rule(length=st.integers(1, 9), burn_in=st.integers(0, 5), **STACKS)
    def sample_across(self, length, burn_in, stack, pad):
        if not any(self.has_frames(*self.steps[id_], stack) for id_ in self.live()):
            return
        circle = [
            (episode, t, start, start + m) for episode, start, m in self.runs() for t in range(start, start + m + 1)
        ]
        keys = ["obs", "cost", "terminated", "step_id", "t"]
        for row in rows(
            self.replay.sample_sequences(4, length, burn_in=burn_in, across=True, stack=stack, pad=pad, keys=keys)
        ):
            drawn = next(
                at
                for at, (*step, _, stop) in enumerate(circle)
                if tuple(step) == self.steps[row["id"]] and step[1] < stop
            )
            positions = [circle[(drawn + k) % len(circle)] for k in range(-burn_in, length + 1)]
            is_seen = [not start or t + 1 - stack >= start for _, t, start, _ in positions]
            blank = [0] * stack if stack > 1 else 0
            steps = [
                (e, t) if t < stop and own else None
                for (e, t, _, stop), own in zip(positions[:-1], is_seen, strict=False)
            ]
            assert row == {
                "obs": seen(
                    [
                        self.frames(*at[:2], stack, pad) if own else blank
                        for at, own in zip(positions, is_seen, strict=True)
                    ]
                ),
                "cost": [self.cost(*step) if step else 0 for step in steps],
                "terminated": [bool(step) and self.flags(*step)[0] for step in steps],
                "step_id": [step[0].ids[step[1]] if step else -1 for step in steps],
                "t": [step[1] if step else 0 for step in steps],
                "valid": [bool(step) for step in steps],
                "mask": [bool(step) and at >= burn_in for at, step in enumerate(steps)],
                "first": [t == start for _, t, start, _ in positions],
                "id": row["id"],
                "weight": 1,
            }
            assert row["step_id"][burn_in] == row["id"]

    @precondition(lambda self: self.steps)
    @rule(strategy=st.sampled_from(["future", "final"]), ends=st.booleans(), **READS)
    def sample_with_hindsight(self, strategy, ends, n_step, stack, pad):
        if not any(self.has_frames(*self.steps[id_], stack) for id_ in self.live()):
            return
        hindsight = Hindsight(
            np.subtract, terminated=np.equal if ends else None, ratio=0.7, strategy=strategy, goal="goal", achieved="n"
        )
        for row in rows(
            self.replay.sample(8, n_step=n_step, stack=stack, pad=pad, gamma=0.5, summed=["cost"], hindsight=hindsight)
        ):
            (episode, t), goal = self.steps[row["id"]], np.max(row["obs"]["goal"])
            if goal <= 0:
                assert row == self.transition(row["id"], n_step, stack, pad) | {"weight": 1}
                continue
            away, left = goal - episode.base - t, self.ahead(episode, t, 10**4)
            assert away == left if strategy == "final" else 1 <= away <= left
            m = min(n_step, away if ends else left)
            expected = self.transition(row["id"], m, stack, pad) | {"weight": 1}
            expected["reward"] = sum(0.5**k * (k + 1 - away) for k in range(m))
            expected["obs"]["goal"] = expected["next_obs"]["goal"] = goal if stack == 1 else [goal] * stack
            if ends:
                expected["truncated"] |= expected["terminated"] and m != away
                expected |= {"terminated": m == away, "discount": 0 if m == away else 0.5**m}
            assert row == expected

    @precondition(lambda self: self.steps)
    @rule(data=st.data())
    def update(self, data):
        ids, costs = st.integers(-1, len(self.steps) - 1), st.sampled_from([7, 8, 0.5])
        pairs = data.draw(st.lists(st.tuples(ids, costs), min_size=4, max_size=4))
        self.replay.update(
            np.reshape([id_ for id_, _ in pairs], (2, 2)), cost=np.reshape([cost for _, cost in pairs], (2, 2))
        )
        self.costs.update(pairs)

    @invariant()
    def holds_the_newest_steps_as_episodes(self):
        assert (plain(self.replay.ids()), len(self.replay)) == (list(self.live()), len(self.live()))
        expected = [
            (t, list(range(episode.base + t, episode.base + t + m + 1)), *self.flags(episode, t + m - 1))
            for episode, t, m in self.runs()
        ]
        found = [
            (e.t_started, plain(e.get_observations()["n"]), e.is_terminated, e.is_truncated)
            for e in self.replay.episodes()
        ]
        assert found == expected
        ring = self.replay._ring
        assert ring.last_rows - len(ring.free) == len(expected)  # One more observation for each.


TestReplay = ReplayMachine.TestCase
