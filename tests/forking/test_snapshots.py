"""A recording holds its env's state, if all of that is plain. Else it holds the history, and is exact or refused."""

import enum
import itertools
import pickle
import random
import time
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest

import lookback
from lookback.errors import ForkError
from lookback.forking import registry
from tests.forking import long_runs
from tests.plain import plain

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def no_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


@pytest.mark.parametrize(
    ("needs", "cases"),
    [
        ("gymnasium", [("CartPole-v1", None, True), ("Pendulum-v1", None, False), ("Blackjack-v1", None, False)]),
        ("mujoco", [("Ant-v5", None, False), ("Humanoid-v5", None, True)]),
        ("cv2", [("Qbert", 1, False), ("Pong", 4, True)]),
    ],
    ids=["small", "mujoco", "atari"],
)
def test_runs_resume_bit_for_bit_in_a_new_process(tmp_path, needs, cases):
    pytest.importorskip(needs), pytest.importorskip("ale_py" if needs == "cv2" else needs)
    long_runs.save_runs(tmp_path, cases, moments=1, most_steps=200)
    assert [line.split()[0] for line in long_runs.resumed_elsewhere(tmp_path)] == ["same"] * len(cases)


class Toy(gym.Env):
    """A subclass gives each step's number, in `advance`."""

    def __init__(self, scale=1.0):
        self.observation_space, self.action_space = gym.spaces.Box(-np.inf, np.inf, (), float), gym.spaces.Discrete(2)
        self.scale = scale
        self.begin()

    def begin(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(()), {}

    def step(self, action):
        return np.array(self.advance(action) * self.scale, float), 0.0, False, False, {}


def play(env, steps):
    return [plain(env.step(step % 2)[0]) for step in range(steps)]


def started(make, steps=40, seed=0):
    env = lookback.record(make(), keep_history=True)
    env.reset(seed=seed), play(env, steps), env.drain()
    return env


def resumed(make, path):
    env = lookback.record(make(), keep_history=True)
    env.set_recording(lookback.load(path))
    return env


def calls_in(env):
    return len(env.get_recording()["history"]["calls"])


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


Place = namedtuple("Place", "x side")
LEVELS = [[1, 2], [3, 5]]


@dataclass(slots=True)
class Piece:
    place: Place
    owner: object

    def worth(self):
        return self.place.x * self.place.side.value


class Tangled(Toy):
    """Its state has shared objects, cycles, views, and objects that are made as it runs."""

    def begin(self):
        self.board, self.pieces = np.zeros((3, 4), order="F"), deque(maxlen=3)
        self.visits, self.own, self.legacy = Counter(), random.Random(1), np.random.RandomState(2)
        self.large = np.arange(300_000.0)
        self.total = lambda: self.board.sum()

    def advance(self, action):
        if not len(self.pieces) % 3:
            self.grid = np.zeros((2, 4))
            self.row, self.same, self.lists = self.grid[1, ::-2], self.grid, defaultdict(list)
        self.row += self.np_random.random()
        self.board[action] += self.own.random() + self.legacy.normal()
        self.pieces.append(Piece(Place(self.own.randrange(9), Side(action + 1)), self))
        self.level, self.worth = LEVELS[action], self.pieces[0].worth
        self.visits[self.pieces[-1].place[0], Side.LEFT] += 1
        self.lists[action].append(1)
        return self.total() + self.same.sum() + self.worth() + max(self.visits.values()) + len(self.lists[1])


@pytest.mark.parametrize("steps", [0, 1, 2, 50])
def test_a_tangled_state_comes_back_as_it_was_tangled(tmp_path, steps):
    env = started(Tangled, steps, seed=None)
    lookback.save(tmp_path / "run", env.get_recording())
    twin = resumed(Tangled, tmp_path / "run")
    assert calls_in(env) <= 1 and (tmp_path / "run").stat().st_size < 100_000
    if steps:
        own = twin.unwrapped
        assert own.same is own.grid and np.shares_memory(own.row, own.grid)
        assert own.pieces[0].owner is own and any(own.level is level for level in LEVELS)
    assert play(twin, 30) == play(env.fork(), 30) == play(env, 30)


def test_a_recording_does_not_grow_with_the_run(tmp_path):
    env, sizes = lookback.record(gym.make_vec("CartPole-v1", 2, "sync"), keep_history=True), []
    env.reset(seed=0)
    for steps in 600, 5400:
        for _ in range(steps):
            env.step(env.action_space.sample())
        env.drain(), env.stats(), lookback.save(tmp_path / "run", env.get_recording())
        sizes.append((tmp_path / "run").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]
    assert len(env._history._log.calls) < 3000


def test_what_the_user_shares_with_the_env_stays_shared(tmp_path):
    class Tuned(Toy):
        def __init__(self, settings):
            super().__init__()
            self.settings = settings

        def advance(self, action):
            return self.settings["level"]

    first, second = {"level": 1}, {"level": 1}
    env = started(lambda: Tuned(first))
    first["level"] = 2
    lookback.save(tmp_path / "run", env.get_recording())
    twin = resumed(lambda: Tuned(second), tmp_path / "run")
    assert play(twin, 1) == [2]
    second["level"] = 3
    assert play(twin, 1) == [3]


HIDDEN = {"count": 0}


def counted():
    HIDDEN["count"] += 1
    return HIDDEN["count"] // 30


class InAGlobal(Toy):
    def advance(self, action):
        return counted()


class InItsClass(Toy):
    count = 0

    def advance(self, action):
        type(self).count += 1
        return self.count // 30


class InAClosure(Toy):
    def begin(self):
        count = 0

        def advance(action):
            nonlocal count
            return (count := count + 1) // 30

        self.advance = advance


class InAnIterator(Toy):
    def begin(self):
        self.count = itertools.count()

    def advance(self, action):
        return next(self.count) // 30


class InALaterIterator(Toy):
    count = None

    def advance(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        self.count = iter(range(99)) if self.steps == 25 else self.count
        return (self.count and next(self.count) // 30) or 0


class InASetsOrder(Toy):
    def begin(self):
        self.cells, self.steps = set(), 0

    def advance(self, action):
        self.steps += 1
        self.cells ^= {self.steps * 8 % 104}
        return next(iter(self.cells), 0)


class InNumpysGenerator(Toy):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)

    def advance(self, action):
        return np.random.random() < 0.1  # noqa: NPY002


class InPythonsGenerator(Toy):
    def reset(self, *, seed=None, options=None):
        import random

        random.seed(seed)
        self.draw = random.random
        return super().reset(seed=seed)

    def advance(self, action):
        return self.draw() < 0.1


def as_a_new_process():
    HIDDEN["count"] = InItsClass.count = 0
    np.random.seed(9), random.seed(9)  # noqa: NPY002


@pytest.mark.parametrize(
    "make",
    [
        InAGlobal,
        InItsClass,
        InAClosure,
        InAnIterator,
        InALaterIterator,
        InASetsOrder,
        InNumpysGenerator,
        InPythonsGenerator,
    ],
)
def test_state_that_is_no_plain_attribute_resumes_from_the_history(tmp_path, make):
    as_a_new_process()
    env = started(make)
    lookback.save(tmp_path / "run", env.get_recording())
    expected = play(env, 60)
    as_a_new_process()
    twin = resumed(make, tmp_path / "run")
    assert calls_in(twin) > 15
    assert play(twin, 60) == expected


def test_state_in_a_file_is_refused(tmp_path):
    name = str(tmp_path / "count")

    class InAFile(Toy):
        def begin(self):
            open(name, "w").close()

        def advance(self, action):
            with open(name, "a") as file:
                return file.write("x") + file.tell()

    lookback.save(tmp_path / "run", started(InAFile).get_recording())
    with pytest.raises(ForkError, match="did not repeat its history"):
        resumed(InAFile, tmp_path / "run")


def test_an_env_that_was_made_in_another_way_is_refused_and_left_as_it_was(tmp_path):
    lookback.save(tmp_path / "run", started(Tangled).get_recording())
    env = lookback.record(Tangled(scale=2.0), keep_history=True)
    with pytest.raises(ForkError, match=r"Tangled\.scale is not what it was"):
        env.set_recording(lookback.load(tmp_path / "run"))
    assert env.unwrapped.scale == 2 and not env.unwrapped.pieces


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ale_py:ALE/Pong-v5", {"repeat_action_probability": 0.0}, "repeat_action_probability=0.25"),
        ("Hopper-v5", {"ctrl_cost_weight": 1.0}, "_ctrl_cost_weight is not what it was"),
    ],
)
def test_a_simulator_with_other_settings_is_refused(name, options, message):
    pytest.importorskip("ale_py" if "ALE" in name else "mujoco")
    env = lookback.record(gym.make(name), keep_history=True)
    env.reset(seed=0)
    with pytest.raises(ForkError, match=message):
        lookback.record(gym.make(name, **options), keep_history=True).set_recording(env.get_recording())


def test_a_recording_makes_no_object_of_a_class_that_the_env_does_not_name():
    state = started(Tangled).get_recording()
    end = state["history"]["end"]
    key = next(key for key, node in end.items() if node[1][1] == "Piece")
    end[key] = ("object", ("subprocess", "Popen"), *end[key][2:])
    with pytest.raises(ForkError, match="Popen"):
        lookback.record(Tangled(), keep_history=True).set_recording(state)


class Engine:
    def __init__(self):
        self.ticks = iter(range(999))

    def tick(self):
        self.now = next(self.ticks)
        return self.now


class Driven(Toy):
    def begin(self):
        self.engine = Engine()

    def advance(self, action):
        return self.engine.tick()


class Restarted(Driven):
    def reset(self, *, seed=None, options=None):
        self.engine = Engine()
        return super().reset(seed=seed)


def set_ticks(engine, state):
    engine.ticks, engine.now = iter(range(state["now"] + 1, 999)), state["now"]


@pytest.mark.parametrize("make", [Driven, Restarted])
def test_a_registered_state_stands_for_the_history(tmp_path, make):
    lookback.register_fork(Engine, get_state=lambda engine: {"now": getattr(engine, "now", -1)}, set_state=set_ticks)
    env = started(make)
    lookback.save(tmp_path / "run", env.get_recording())
    assert calls_in(env) == 1
    assert play(resumed(make, tmp_path / "run"), 2) == play(env.fork(), 2) == play(env, 2) == [40, 41]
    registry._REGISTERED.clear()
    with pytest.raises(ForkError, match="after the same calls of register_fork"):
        resumed(make, tmp_path / "run")


def test_a_registered_state_with_objects_is_refused_when_the_recording_is_taken():
    lookback.register_fork(Engine, get_state=vars, set_state=set_ticks)
    env = started(Driven)
    with pytest.raises(TypeError, match=r"state\['ticks'\], of type range_iterator, .* registered for Engine"):
        env.get_recording()
    assert play(env, 1) == [40]


@pytest.mark.parametrize("given", [{}, {"get_state": vars}, {"set_state": setattr}, {"get_state": 1, "set_state": 2}])
def test_a_registration_needs_a_copy_or_both_halves_of_a_state(given):
    with pytest.raises(TypeError, match="get_state and set_state"):
        lookback.register_fork(Engine, **given)


def test_a_vector_env_that_was_closed_before_the_recording_was_taken_resumes():
    env, twin = (lookback.record(gym.make_vec("CartPole-v1", 2, "sync"), keep_history=True) for _ in range(2))
    env.reset(seed=0), env.close()
    twin.set_recording(env.get_recording())
    assert not twin.unwrapped.closed
    assert twin.step([0, 1])[1].tolist() == [1, 1]


def test_the_seconds_of_an_episode_are_right_under_another_clock(monkeypatch):
    make = lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=3))  # noqa: E731
    monkeypatch.setattr(time, "perf_counter", lambda: 1000.0)
    env = started(make, 2)
    monkeypatch.setattr(time, "perf_counter", lambda: 1007.0)
    state = env.get_recording()
    monkeypatch.setattr(time, "perf_counter", lambda: 5.0)
    twin = lookback.record(make(), keep_history=True)
    twin.set_recording(state)
    assert twin.step(0)[4]["episode"]["t"] == 7


def test_a_recorder_of_an_emulator_still_pickles():
    ale = pytest.importorskip("ale_py")
    env = started(lambda: gym.make("ale_py:ALE/Pong-v5", obs_type="ram"), 2)
    assert isinstance(env.unwrapped.ale, ale.ALEInterface)
    assert pickle.loads(pickle.dumps(env)).reset(seed=0)[0].shape == (128,)


@pytest.mark.parametrize(
    "make_counter",
    [lambda: itertools.count().__next__, lambda: iter(range(999)).__next__, lambda: (n for n in range(999))],
)
def test_compiled_objects_with_no_constructor_are_not_taken_for_plain_ones(tmp_path, make_counter):
    class Numbered(Toy):
        def begin(self):
            self.ids = make_counter()

        def advance(self, action):
            return (self.ids() if callable(self.ids) else next(self.ids)) // 45

    env = started(Numbered)
    lookback.save(tmp_path / "run", env.get_recording())
    assert play(resumed(Numbered, tmp_path / "run"), 9) == play(env, 9)


class ByHand(Toy):
    level = 0

    def begin(self):
        self.bonus = lambda: 0

    def reset(self, *, seed=None, options=None):
        return np.array(HIDDEN["count"] + self.level + self.bonus(), float), {}

    def advance(self, action):
        return 0


@pytest.mark.parametrize(
    "change",
    [
        lambda env: HIDDEN.update(count=3),
        lambda env: setattr(ByHand, "level", 3),
        lambda env: setattr(env, "bonus", lambda: 3),
    ],
)
def test_a_change_by_hand_that_no_snapshot_holds_is_refused_before_a_step_shows_it(tmp_path, change):
    HIDDEN["count"] = ByHand.level = 0
    env = started(ByHand)
    change(env.unwrapped)
    lookback.save(tmp_path / "run", env.get_recording())
    HIDDEN["count"] = ByHand.level = 0
    with pytest.raises(ForkError, match=r"ByHand.* is not what it was"):
        resumed(ByHand, tmp_path / "run")


def test_only_a_set_of_strings_whose_order_may_matter_needs_the_history():
    class Tested(Toy):
        def begin(self):
            self.walls, self.started = {"a", "b"}, time.time()

        def advance(self, action):
            return "a" in self.walls

    class Listed(Tested):
        def advance(self, action):
            return ord(next(iter(self.walls)))

    assert calls_in(started(Tested)) == 1
    assert calls_in(started(Listed)) > 40
    lookback.record(Tested(), keep_history=True).set_recording(started(Tested).get_recording())


def test_a_long_history_says_why_it_grows(monkeypatch):
    monkeypatch.setattr("lookback.forking.history._MANY_CALLS", 30)
    with pytest.warns(UserWarning, match=r"InAnIterator grows with the run.* it holds a itertools.count"):
        started(InAnIterator).get_recording()


def test_a_count_of_instances_is_no_state():
    class Counted(Toy):
        instances = 0

        def __init__(self):
            super().__init__()
            Counted.instances += 1

        def advance(self, action):
            return 0

    env = started(Counted)
    Counted()
    assert calls_in(env) == 1


def test_a_tensor_that_was_changed_by_hand_is_refused():
    torch = pytest.importorskip("torch")

    class Weighted(Toy):
        def begin(self):
            self.weight = torch.zeros(1)

        def advance(self, action):
            return 0

    env = started(Weighted)
    env.unwrapped.weight += 3
    with pytest.raises(ForkError, match=r"Weighted\.weight is not what it was"):
        lookback.record(Weighted(), keep_history=True).set_recording(env.get_recording())


def test_a_class_attribute_that_only_a_subclass_reads_in_its_steps_is_state():
    class Numbered(Toy):
        level = 0

        def __init__(self):
            super().__init__()
            self.first_level = self.level

    class Scored(Numbered):
        def advance(self, action):
            return Numbered.level

    env = started(Scored)
    Numbered.level = 3
    recording = env.get_recording()
    Numbered.level = 0
    with pytest.raises(ForkError, match="a class attribute"):
        lookback.record(Scored(), keep_history=True).set_recording(recording)


def test_a_count_of_instances_in_a_base_class_is_no_state():
    class Counted(Toy):
        instances = 0

    class Counting(Counted):
        def __init__(self):
            super().__init__()
            Counted.instances += 1

        def advance(self, action):
            return 0

    env = started(Counting)
    Counting()
    assert calls_in(env) == 1


@pytest.mark.parametrize("directions", [range(4), "NESW"])
def test_an_attribute_named_like_a_folder_resumes_when_it_is_back_at_its_first_value(directions):
    class Turning(Toy):
        def begin(self):
            self.agent_dir = directions[0]

        def advance(self, action):
            self.agent_dir = directions[(directions.index(self.agent_dir) + 1) % 4]
            return 0

    other = lookback.record(Turning(), keep_history=True)
    other.set_recording(started(Turning, steps=8).get_recording())
    assert other.unwrapped.agent_dir == directions[0]


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.normal()  # noqa: NPY002


def test_a_run_that_cannot_be_repeated_points_to_the_global_generator():
    old, new = (lookback.record(Noisy(gym.make("CartPole-v1")), keep_history=True) for _ in range(2))
    old.reset(seed=0)
    old.step(0)
    with pytest.raises(ForkError, match=r"draw from self\.np_random"):
        new.set_recording(old.get_recording())
