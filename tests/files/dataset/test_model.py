"""A dataset under adds, chunks, recorders, edits, rollbacks, reopening and old readers, against plain lists."""

import copy
import os
import pickle
import shutil
import tempfile
import warnings
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import lookback
from lookback import Collector, Dataset, SingleAgentEpisode
from tests.files.dataset.cameras import frame_of, numbers_in


@dataclass
class Plain:
    """An episode as lists. Observation t is the number `first + t`, and so is its info."""

    first: int
    t: int = 0
    actions: list = field(default_factory=list)
    rewards: list = field(default_factory=list)
    is_done: bool = False
    labels: dict = field(default_factory=dict)
    recorder: int | None = None

    def seen(self):
        numbers = list(range(self.first + self.t, self.first + self.t + len(self.actions) + 1))
        return numbers, self.t, self.actions, self.rewards, self.is_done, self.labels


def observation(number):
    return {"front": frame_of(number, (16, 32)), "number": number, "words": np.arange(number % 3)}


def seen(episode):
    obs = episode.get_observations()
    numbers = obs["number"].tolist()
    assert numbers_in(obs["front"]).tolist() == [info["n"] for info in episode.get_infos()] == numbers
    assert [len(words) for words in obs["words"]] == [number % 3 for number in numbers]
    labels = {name: value for name, value in episode.custom_data.items() if name != "env_index"}
    actions, rewards = list(episode.actions), list(episode.rewards)
    return numbers, episode.t_started, actions, rewards, episode.is_done, labels


def assert_holds(dataset, expected):
    assert list(map(seen, dataset)) == [own.seen() for own in expected]
    if dataset.num_steps:
        batch = lookback.transitions(dataset, keys=["obs.number", "next_obs.number", "reward"])
        assert batch["obs"]["number"].tolist() == [number for own in expected for number in own.seen()[0][:-1]]
        assert (batch["next_obs"]["number"] == batch["obs"]["number"] + 1).all()
        assert batch["reward"].tolist() == [reward for own in expected for reward in own.rewards]


SPACE = spaces.Dict(
    front=spaces.Box(0, 255, (16, 32, 3), np.uint8),
    number=spaces.Discrete(1 << 16),
    words=spaces.Sequence(spaces.Discrete(3), stack=True),
)
VALUES = st.sampled_from([0, 1, 2, 0.5])
RECORDERS = st.integers(0, 1)
PLACES = st.integers(0, 99)


class DatasetModel(RuleBasedStateMachine):
    """`kept` is what a new reader must see. Each recorder has a running episode, and perhaps a saved recording."""

    @initialize(options=st.sampled_from([{}, {"compress": True}, {"video": ["obs.front"]}]))
    def begin(self, options):
        self.folder = tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)  # No slow syncs.
        self.options, self.firsts = options, count(0, 100)
        self.dataset = self.opened()
        self.kept, self.removed_steps, self.readers = [], 0, []
        self.collectors, self.running, self.ended, self.saves = {}, {}, {}, {}

    def teardown(self):
        for collector in getattr(self, "collectors", {}).values():
            collector.close()
        shutil.rmtree(getattr(self, "folder", ""), ignore_errors=True)

    def opened(self):
        return Dataset(self.folder, "a", **self.options)

    def chunk(self, own, actions, is_done):
        start = own.t + len(own.actions)
        numbers = range(own.first + start, own.first + start + len(actions) + 1)
        own.actions, own.rewards, own.is_done = own.actions + actions, own.rewards + actions, is_done
        return SingleAgentEpisode(
            str(own.first),
            observations=list(map(observation, numbers)),
            observation_space=SPACE,
            infos=[{"n": number} for number in numbers],
            actions=actions,
            rewards=actions,
            terminated=is_done,
            t_started=start,
            len_lookback_buffer=0,
        )

    @rule(given=st.lists(st.tuples(st.lists(VALUES, min_size=1, max_size=10), st.booleans()), max_size=3))
    def add(self, given):
        new = [Plain(next(self.firsts)) for _ in given]
        self.dataset.add(self.chunk(own, *how) for own, how in zip(new, given, strict=True))
        self.kept += new

    @rule(place=PLACES, actions=st.lists(VALUES, max_size=3), is_done=st.booleans())
    def add_a_chunk(self, place, actions, is_done):
        if running := [own for own in self.kept if not own.is_done and own.recorder is None]:
            self.opened().add(self.chunk(running[place % len(running)], actions, is_done))

    @rule(place=PLACES)
    def remove(self, place):
        if self.kept:
            self.dataset.remove(place % len(self.kept))
            own = self.kept.pop(place % len(self.kept))
            self.removed_steps += len(own.actions)
            self.forget_saves(own.recorder)

    @rule(place=PLACES)
    def remove_and_take_back(self, place):
        if self.kept:
            self.dataset.remove(place % len(self.kept))
            self.dataset.add(self.dataset.removed[-1:])
            self.kept.append(self.kept.pop(place % len(self.kept)))
            self.forget_saves(self.kept[-1].recorder)

    @rule(value=VALUES)
    def set_a_label(self, value):
        self.dataset.labels["curated"] = value
        for own in self.kept:
            own.labels = own.labels | {"curated": value}
        self.saves.clear()

    @precondition(lambda self: any(own.actions for own in self.kept))
    @rule()
    def set_the_rewards(self):
        self.dataset["reward"] = self.dataset["reward"] + 1
        for own in self.kept:
            own.rewards = [reward + 1 for reward in own.rewards]
        self.readers = [(reader, expected) for reader, expected in self.readers if not isinstance(reader, bytes)]
        self.saves.clear()

    def forget_saves(self, recorder):
        """What a rollback does to a curator's edits has tests of its own."""
        self.saves.pop(recorder, None)

    def collector(self, recorder):
        if recorder not in self.collectors:
            self.collectors[recorder] = Collector(None, SPACE, into=self.opened(), lookback=1)
        return self.collectors[recorder]

    def end(self, recorder, is_done):
        own = self.running.pop(recorder, None)
        if own is not None and own.actions:
            own.is_done = is_done
            self.kept += [] if own.labels.get("discarded") else [own]
        return own

    @rule(recorder=RECORDERS, actions=st.lists(VALUES, min_size=1, max_size=10), ends=st.booleans())
    def step(self, recorder, actions, ends):
        if recorder not in self.running:
            self.reset(recorder)
        own = self.running[recorder]
        for at, action in enumerate(actions, 1):
            own.actions, own.rewards = [*own.actions, action], [*own.rewards, action]
            number, is_last = own.first + len(own.actions), ends and at == len(actions)
            self.collector(recorder).step(action, observation(number), action, is_last, False, {"n": number})
        if ends:
            self.ended[recorder] = self.end(recorder, True)

    @rule(recorder=RECORDERS)
    def reset(self, recorder):
        if recorder not in self.collectors:  # A new recorder writes under a new name.
            self.forget_saves(recorder)
        self.end(recorder, True)
        self.ended.pop(recorder, None)
        self.running[recorder] = own = Plain(next(self.firsts), recorder=recorder)
        self.collector(recorder).reset(observation(own.first), {"n": own.first})

    @rule(recorder=RECORDERS, value=VALUES)
    def label(self, recorder, value):
        if own := self.running.get(recorder) or self.ended.get(recorder):
            self.collector(recorder).label(said=value)
            own.labels = own.labels | {"said": value}

    @rule(recorder=RECORDERS)
    def discard(self, recorder):
        if own := self.running.get(recorder) or self.ended.get(recorder):
            self.collector(recorder).discard()
            if any(own is other for other in self.kept):
                self.kept = [other for other in self.kept if other is not own]
                self.removed_steps += len(own.actions)
            own.labels = own.labels | {"discarded": True}

    @rule(recorder=RECORDERS)
    def close(self, recorder):
        if recorder in self.collectors:
            self.collectors.pop(recorder).close()
            self.end(recorder, False)
            self.ended.pop(recorder, None)

    @rule(recorder=RECORDERS)
    def save(self, recorder):
        if recorder in self.collectors:
            model = [own for own in self.kept if own.recorder == recorder], self.running.get(recorder)
            state = self.collectors[recorder].get_recording()
            self.saves[recorder] = state, copy.deepcopy((*model, self.ended.get(recorder)))

    @rule(recorder=RECORDERS, anew=st.booleans())
    def roll_back(self, recorder, anew):
        if recorder not in self.saves:
            return
        state, model = self.saves[recorder]
        if anew:
            self.close(recorder)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.collector(recorder).set_recording(state, rollback=True)
        kept, running, ended = copy.deepcopy(model)
        others = [own for own in self.kept if own.recorder != recorder]
        places = [seen(episode)[0][0] for episode in Dataset(self.folder)]
        self.kept = sorted(others + kept, key=lambda own: places.index(own.first))
        assert [own for own in self.kept if own.recorder != recorder] == others
        assert [own for own in self.kept if own.recorder == recorder] == kept
        self.running = {key: own for key, own in (self.running | {recorder: running}).items() if own}
        self.ended[recorder] = ended
        self.removed_steps = Dataset(self.folder).removed.num_steps

    @rule(is_pickled=st.booleans(), step=st.sampled_from([None, 1, -2]))
    def keep_a_reader(self, is_pickled, step):
        reader = Dataset(self.folder) if step is None else self.dataset[::step]
        expected = [replace(own) for own in self.kept[::step]]
        self.readers = [*self.readers[-2:], (pickle.dumps(reader) if is_pickled else reader, expected)]

    @rule()
    def reopen(self):
        self.dataset.close()
        self.dataset = self.opened()
        lookback.verify(self.folder)

    @invariant()
    def all_see_what_they_should(self):
        self.dataset.refresh()
        assert_holds(self.dataset, self.kept)
        assert self.dataset.removed.num_steps == self.removed_steps
        for reader, expected in self.readers:
            assert_holds(pickle.loads(reader) if isinstance(reader, bytes) else reader, expected)


@pytest.mark.parametrize("seconds", [0, 99], ids=["a piece for each step", "few pieces"])
def test_against_plain_lists(monkeypatch, seconds):
    monkeypatch.setattr("lookback.recording.delivery._SECONDS", seconds)
    examples = max(settings().max_examples // 8, 4)
    run_state_machine_as_test(DatasetModel, settings=settings(max_examples=examples, stateful_step_count=40))
