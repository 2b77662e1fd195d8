"""`check_fork`: finding state that a copy cannot see."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lookback.arguments import integer, shown
from lookback.errors import ForkError
from lookback.forking.copies import ForksItself, fork, paused
from lookback.forking.layers import layers_of
from lookback.forking.outcomes import digest, outcome
from lookback.items.values import copy_value


def check_fork(env: Any, steps: int = 100) -> None:
    """Step a fork beside `env` with random actions, and raise `ForkError` at the first difference.

    This advances `env`, and resets it when an episode ends. A recorder stores none of these steps, and is reset after
    them, which ends the episode that was running as truncated.
    """
    steps = integer(steps, "steps", 1)
    recorders = [layer for layer in layers_of(env) if isinstance(layer, ForksItself)]
    paused(recorders, lambda can_step: _compare(env, steps, can_step))
    if recorders:
        env.reset()


def _compare(env: Any, steps: int, can_step: bool) -> None:
    pair = _Pair(env)
    play = _play_turns if hasattr(env, "agent_iter") else _play_parallel
    if isinstance(env, (gymnasium.Env, VectorEnv)):
        play = _play_gymnasium
    try:
        if not can_step:
            pair.call("reset")
        for _ in islice(play(pair), steps):
            pair.step += 1
    finally:
        if isinstance(getattr(env, "unwrapped", None), gymnasium.vector.AsyncVectorEnv):
            pair.twin.close()


class _Pair:
    """An env and its fork, which get the same calls."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.twin = fork(env)
        self.step = 0
        self._seeds = np.random.default_rng(0)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        sides = []
        for env in (self.env, self.twin):
            result = getattr(env, method)(*copy_value(args), **copy_value(kwargs))
            sides.append(copy_value(outcome(env, method, result), True))
        for part, value in sides[0].items():
            if digest(value) != digest(sides[1][part]):
                raise ForkError(
                    f"the fork's {part} differs after {self.step} steps: expected {shown(value)}, found "
                    f"{shown(sides[1][part])}. The env has state that a copy cannot see, such as a global random "
                    "generator; draw from self.np_random, or call register_fork"
                )
        return sides[0]

    def action(self, space: Any, mask: Any = None) -> Any:
        space = copy.deepcopy(space)  # The env's own keeps its random state.
        space.seed(int(self._seeds.integers(1 << 31)))
        return space.sample() if mask is None else space.sample(np.asarray(mask, np.int8))


def _play_gymnasium(pair: _Pair) -> Iterator[None]:
    env = pair.env
    try:
        result = pair.call("step", pair.action(env.action_space))
    except gymnasium.error.ResetNeeded:
        pair.call("reset")
        result = pair.call("step", pair.action(env.action_space))
    while True:
        done = np.logical_or(result["terminated"], result["truncated"])
        if done.any() and not isinstance(env, VectorEnv):
            pair.call("reset")
        elif done.any() and getattr(env.unwrapped, "autoreset_mode", None) is AutoresetMode.DISABLED:
            pair.call("reset", options={"reset_mask": done})
        yield
        result = pair.call("step", pair.action(env.action_space))


def _play_turns(pair: _Pair) -> Iterator[None]:
    env = pair.env
    while True:
        if not getattr(env, "agents", None):
            pair.call("reset")
        agent = env.agent_selection
        seen = pair.call("observe", agent)["observation"]
        mask = seen.get("action_mask") if isinstance(seen, dict) else env.infos[agent].get("action_mask")
        is_done = env.terminations[agent] or env.truncations[agent]
        pair.call("step", None if is_done else pair.action(env.action_space(agent), mask))
        yield


def _play_parallel(pair: _Pair) -> Iterator[None]:
    env = pair.env
    while True:
        if not getattr(env, "agents", None):
            pair.call("reset")
        pair.call("step", {agent: pair.action(env.action_space(agent)) for agent in env.agents})
        yield
