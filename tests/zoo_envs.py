"""Small PettingZoo envs whose right values can be worked out by eye."""

import copy

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Adding(ParallelEnv):
    """Each agent's next observation is this one plus its action, which is also its reward. Each reset jumps ahead."""

    def __init__(self, length=3):
        self.metadata, self.render_mode = {"name": "adding"}, None
        self.possible_agents, self.length = ["a", "b"], length
        self.totals = {"a": 0, "b": 500}
        self.spaces = spaces.Discrete(10**6), spaces.Discrete(9)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.left = self.possible_agents[:], self.length
        self.totals = {agent: total + 1000 for agent, total in self.totals.items()}
        return dict(self.totals), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.left -= 1
        self.totals = {agent: total + int(actions[agent]) for agent, total in self.totals.items()}
        rewards = {agent: float(action) for agent, action in actions.items()}
        flags = dict.fromkeys(actions, not self.left), dict.fromkeys(actions, False)
        self.agents = self.agents if self.left else []
        return dict(self.totals), rewards, *flags, {agent: {} for agent in actions}


def adding(kind):
    return Adding() if kind == "parallel" else AddingInTurns()


class AddingInTurns(AECEnv):
    """The same, with each move made at once."""

    def __init__(self):
        self.both = Adding(6)
        self.metadata, self.render_mode, self.possible_agents = self.both.metadata, None, ["a", "b"]
        self.observation_space, self.action_space = self.both.observation_space, self.both.action_space

    def observe(self, agent):
        return self.both.totals[agent]

    def reset(self, seed=None, options=None):
        self.infos = self.both.reset()[1]
        self.agents, self.agent_selection = ["a", "b"], "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        _, self.rewards, self.terminations, _, _ = self.both.step({"a": 0, "b": 0, self.agent_selection: action})
        self.agent_selection = "b" if self.agent_selection == "a" else "a"


class Relay(Adding):
    """Agent n joins at env step n, and lives for two steps. Each observes the env step."""

    def reset(self, seed=None, options=None):
        self.agents, self.now = [0], 0
        return {0: 0}, {0: {}}

    def step(self, actions):
        self.now += 1
        known = [*self.agents, self.now]
        terminations = {agent: agent == self.now - 2 for agent in known}
        self.agents = [agent for agent in known if not terminations[agent]]
        same = [dict.fromkeys(known, value) for value in (self.now, 1.0, False, {})]
        return same[0], same[1], terminations, same[2], same[3]


class Restless(ParallelEnv):
    """Agents join, die and are truncated at random. Each is paid only for steps in which it acts."""

    def __init__(self, space=None, count=4):
        self.metadata, self.render_mode = {"name": "restless"}, None
        self.possible_agents = [f"agent_{index}" for index in range(count)]
        self.spaces = copy.deepcopy(space or spaces.Box(0, 1, (2,))), spaces.Discrete(3, start=1)
        self.state_space = spaces.Box(0, 99, (1,))

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def state(self):
        return np.float32([self.t])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
            self.spaces[0].seed(seed)
        order = self.np_random.permutation(self.possible_agents).tolist()
        self.t, self.agents, self.waiting = 0, order[:2], order[2:]
        return {agent: self.spaces[0].sample() for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        rng, before = self.np_random, self.agents
        seen = before + ([self.waiting.pop()] if self.waiting and rng.random() < 0.3 else [])
        terminations, truncations = ({a: a in before and bool(rng.random() < 0.15) for a in seen} for _ in range(2))
        self.t, self.agents = self.t + 1, [agent for agent in seen if not (terminations[agent] or truncations[agent])]
        rewards = {agent: float(actions[agent] * rng.integers(4)) if agent in before else 0 for agent in seen}
        infos = {agent: {"cost": self.t} for agent in seen}
        return {agent: self.spaces[0].sample() for agent in seen}, rewards, terminations, truncations, infos


class OutOfTurn(Adding):
    """It pays 1, 2, 4 and 8 to all. One agent leaves after a step, one joins after two, and one skips the second."""

    ACTING = (["early", "idle"], [], ["late", "idle"], ["late", "idle"])
    OBSERVING = (["early", "idle"], ["late", "idle"], ["late", "idle"], ["late", "idle"])
    ENDING = (["early"], [], [], ["late", "idle"])

    def __init__(self):
        super().__init__()
        self.possible_agents = ["early", "late", "idle"]

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["early", "idle"], 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        seen, ending, reward = self.OBSERVING[self.t], self.ENDING[self.t], 2.0**self.t
        self.t, self.agents = self.t + 1, [agent for agent in seen if agent not in ending]
        flags = {agent: agent in ending for agent in seen}, dict.fromkeys(seen, False)
        return dict.fromkeys(seen, self.t), dict.fromkeys(self.possible_agents, reward), *flags, {}
