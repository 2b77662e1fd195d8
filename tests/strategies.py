"""Random spaces, indices and episodes."""

import copy

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

from lookback import MultiAgentEpisode, SingleAgentEpisode

FIXED = [
    spaces.Box(-1, 1, (3,), np.float32),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(-5, 5, (), np.float64),
    spaces.Discrete(3, start=2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]]),
    spaces.MultiBinary(2),
]
VARYING = [
    spaces.Text(5),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
]


def nested_spaces(leaves=FIXED + VARYING):
    def nest(inner):
        dicts = st.dictionaries(st.sampled_from("bac"), inner, min_size=1, max_size=2)
        return st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple) | dicts.map(
            lambda d: spaces.Dict(list(d.items()))
        )

    def seeded(space, seed):
        space = copy.deepcopy(space)
        space.seed(seed)
        return space

    return st.builds(seeded, st.recursive(st.sampled_from(leaves), nest, max_leaves=3), st.integers(0, 99))


INDEX = st.integers(-9, 9)
SLICES = st.builds(slice, st.none() | INDEX, st.none() | INDEX, st.sampled_from([None, None, 1, 2, -1, -3]))
INDICES = st.none() | INDEX | SLICES | st.lists(INDEX, max_size=4)
ENDS = st.sampled_from([(False, False), (True, False), (False, True), (True, True)])


@st.composite
def traces(draw, leaves=FIXED + VARYING):
    """A space, a reset and the arguments of some steps."""
    space, count, has_extras = draw(nested_spaces(leaves)), draw(st.integers(0, 7)), draw(st.booleans())
    steps = [
        {
            "observation": space.sample(),
            "action": draw(st.integers(0, 3)),
            "reward": draw(st.sampled_from([0, 1, 0.5, -2.0])),
            "infos": draw(st.sampled_from([{}, {"t": t}, {"x": {"y": np.arange(2)}, 3: (1, "a")}])),
            "extra_model_outputs": {"v": np.float32(t), "h": {"c": np.full(2, t)}} if has_extras else None,
        }
        for t in range(count)
    ]
    if steps:
        steps[-1]["terminated"], steps[-1]["truncated"] = draw(ENDS)
    return space, space.sample(), steps


def played(trace, cls=SingleAgentEpisode, steps=None):
    space, first, all_steps = copy.deepcopy(trace)
    episode = cls("id", observation_space=space, action_space=spaces.Discrete(4))
    episode.custom_data["note"] = [1]
    episode.add_env_reset(first, {"first": True})
    for step in all_steps[:steps]:
        episode.add_env_step(**step)
    return episode


def multi_trace(seed, tame=False):
    """A reset and env steps of up to four agents. Observations are unique numbers.

    A tame trace has only what RLlib takes: an agent acts right after it observes, and is paid only for an action.
    """
    rng = np.random.default_rng(seed)
    agents, together = "abcd"[: rng.integers(1, 5)], rng.random() < 0.3
    numbers = iter(range(1, 1000))
    first = {agent: next(numbers) for agent in agents if together or agent == "a" or rng.random() < 0.4}
    waiting, acted, done, steps = set(first), set(), set(), []
    for t in range(rng.integers(0, 10)):
        actions = {a: int(rng.integers(4)) for a in sorted(waiting) if tame or rng.random() < 0.8}
        waiting, acted = waiting - set(actions), acted | set(actions)
        alive = [agent for agent in agents if agent not in done]
        observations = {a: next(numbers) for a in alive if together or rng.random() < 0.5}
        paid = [a for a in agents if (a in acted if tame else rng.random() < 0.5)]
        step = {
            "observations": observations,
            "actions": actions,
            "rewards": {agent: float(rng.integers(-2, 9)) for agent in paid},
            "infos": {agent: {"t": t} for agent in observations},
            "terminateds": {a: True for a in alive if (a in acted or not tame) and rng.random() < 0.08},
            "truncateds": {a: True for a in alive if not tame and rng.random() < 0.04},
            "extra_model_outputs": {agent: {"v": action + 0.5} for agent, action in actions.items()},
        }
        steps.append(step)
        done |= {*step["terminateds"], *step["truncateds"]}
        waiting, acted = (waiting | set(observations)) - done, acted - set(observations) - done
        if not waiting and not acted and done:
            step["terminateds"]["__all__"] = True
            break
        if not tame and rng.random() < 0.06:
            step["terminateds" if rng.random() < 0.5 else "truncateds"]["__all__"] = True
            break
    return first, steps


def multi_played(trace, cls=MultiAgentEpisode, steps=None):
    first, all_steps = copy.deepcopy(trace)
    episode = cls(
        "id",
        observation_space={agent: spaces.Discrete(99) for agent in "abcd"},
        action_space={agent: spaces.Discrete(4) for agent in "abcd"},
    )
    episode.add_env_reset(observations=first)
    for step in all_steps[:steps]:
        episode.add_env_step(**step)
    return episode
