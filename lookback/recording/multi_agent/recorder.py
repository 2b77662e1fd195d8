"""Recording several agents, whether they act together or in turns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from lookback.batches.source import Pad
from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer, store_of, traits_of
from lookback.commits import Write, all_locked, assigning, commit, hand_over
from lookback.episodes import fields
from lookback.episodes.access import buffer_at
from lookback.episodes.lifecycle import new_id
from lookback.episodes.multi_agent.access import present_of, tracks_of
from lookback.episodes.multi_agent.agent_ids import NAMED_ERRORS, naming
from lookback.episodes.multi_agent.appending import is_done, prepare_env_step, rename
from lookback.episodes.multi_agent.env_step import EnvStep, final_flags
from lookback.episodes.multi_agent.episode import MultiAgentEpisode, end_of
from lookback.episodes.multi_agent.track import Track
from lookback.items.layout import layout_of_space
from lookback.items.steps import StepCheck
from lookback.items.values import copy_value
from lookback.packed.episodes import Episodes
from lookback.recording import stats
from lookback.recording.delivery import Drain
from lookback.recording.recorder import Recorder
from lookback.recording.settings import ENDED, INTERRUPTED, NOT_RESET, Settings, needs_reset
from lookback.recording.windows import Recent, WindowShape, last_values
from lookback.replay.buffer import ReplayBuffer, atomically, lock_of, plan_add, ring_of
from lookback.storage.arrays import ArrayStore
from lookback.text import printable

_PLAIN_ATTRIBUTES = ("returns", "last_fields", "last_extras", "ended")


class Undrained(NamedTuple):
    """The episodes that a recorder holds. A drain makes a new one, so that it can be undone."""

    newest: MultiAgentEpisode | None  # Running or done; windows read from it.
    finished: list[MultiAgentEpisode]


class AgentsRecorder(Recorder):
    """What the two PettingZoo recorders share."""

    def _start(self, settings: Settings) -> None:
        settings.check_kind(is_zoo=True)
        possible = getattr(self.env, "possible_agents", settings.by_agent)  # Some envs make agents up as they go.
        for agent in settings.by_agent:
            if agent not in possible:
                raise ValueError(printable(f"into: expected possible_agents, {list(possible)}; found {agent!r}"))
        if settings.delivery is not None:
            self._check_agents_are_alike()
        super()._start(settings)
        self._undrained = Undrained(None, [])
        self._returns: dict[Any, Any] = {}
        self._last_fields: dict[Any, dict[str, Any]] = {}
        self._last_extras: dict[Any, dict[str, Any]] = {}  # They give an extra's window its shape in a new episode.
        self._ended: list[tuple[dict[Any, Any], int]] = []  # The returns and the length of each episode.
        self._left: dict[Any, Track] = {}  # The ends of the agents that the newest chunk leaves out, for their windows.
        self._checks: dict[Any, StepCheck] = {}

    @property
    def t(self) -> dict[Any, int]:
        """The actions so far of each agent in the running episode: 0 on a first observation."""
        return {agent: track.episode.t + (track.open is not None) for agent, track in self._observed().items()}

    def window(
        self, k: int, field: str = "obs", *, pad: Pad = "zeros", one_hot_discrete: bool = False
    ) -> dict[Any, Any]:
        """The last `k` of each agent's own values of "obs", "action", "reward" or an extra, padded before its first."""
        if self._undrained.newest is None:
            raise needs_reset(NOT_RESET)
        extras = {name for given in self._last_extras.values() for name in given}
        shape = self._settings.check_window(k, field, pad, one_hot_discrete, extras)
        return {agent: self._window_of(agent, track, field, shape) for agent, track in self._observed().items()}

    @overload
    def drain(self, *, running: bool = True, packed: Literal[False] = False) -> list[MultiAgentEpisode]: ...
    @overload
    def drain(self, *, running: bool = True, packed: Literal[True]) -> Episodes: ...
    @overload
    def drain(self, *, running: bool = True, packed: bool) -> list[MultiAgentEpisode] | Episodes: ...
    def drain(self, *, running: bool = True, packed: bool = False) -> Any:
        """The episodes that ended since the last drain and, if `running`, a chunk with the running one's new steps.

        They come as a list or, with `packed`, as one `Episodes` of the agents' own.
        """
        return self._drain(running, packed)

    def _prepare_drain(self, running: bool, packed: bool) -> Drain:
        newest, episodes = self._undrained.newest, list(self._undrained.finished)
        if newest is not None and running and len(newest) and not newest.is_done:
            episodes.append(newest)
            newest = self._going_on(newest, newest.cut(self._settings.lookback))
        elif episodes and episodes[-1] is newest:  # What is handed out is the caller's, so windows read from a copy.
            newest = self._going_on(episodes[-1], end_of(episodes[-1], self._settings.lookback))
        return Drain(Episodes(episodes) if packed else episodes, self, "_undrained", Undrained(newest, []))

    def stats(self) -> dict[str, Any]:
        """The `return` by agent, the `length` in env steps and the `env_index` of the episodes that ended.

        It keeps the newest million. An agent that took no part in an episode has a return of 0 there.
        """
        ended = self._ended[-stats.MOST_EPISODES :]
        known = {agent: total for returns, _ in ended for agent, total in returns.items()}
        by_agent = {
            agent: np.array([returns.get(agent, np.zeros_like(total)) for returns, _ in ended], float)
            for agent, total in known.items()
        }
        lengths = np.array([length for _, length in ended], np.int64)
        columns = {"return": by_agent, "length": lengths, "env_index": np.zeros_like(lengths)}
        return hand_over(columns, self, "_ended", [])

    def _check_agents_are_alike(self) -> None:
        """A dataset would else refuse the first episode, once it has been played."""
        env = self.env
        for space_of in (env.observation_space, env.action_space):
            layouts = {agent: layout_of_space(space_of(agent)) for agent in getattr(env, "possible_agents", ())}
            shapes = {
                frozenset(zip(own.paths, [leaf.shape for leaf in own.leaves], strict=True)) for own in layouts.values()
            }
            if len(shapes) > 1:
                found = ", ".join(f"{layout} for {agent!r}" for agent, layout in layouts.items())
                raise ValueError(
                    printable(f"into: a dataset holds agents of one shape, found {found}; ")
                    + "drain, and add each kind's agent_episodes to a dataset of its own"
                )

    def _all_tracks(self) -> dict[Any, Track]:
        newest = self._undrained.newest
        held = {} if newest is None else tracks_of(newest)
        return self._left | {agent: track for agent, track in held.items() if agent not in self._left}

    def _observed(self) -> dict[Any, Track]:
        return {agent: track for agent, track in self._all_tracks().items() if track.arrived}

    def _going_on(self, episode: MultiAgentEpisode, chunk: MultiAgentEpisode) -> MultiAgentEpisode:
        """The chunk that follows an episode, with nothing of the agents that have left."""
        for agent in tracks_of(episode).keys() - tracks_of(chunk).keys():
            if agent not in self._left:
                track = tracks_of(episode)[agent]
                self._left[agent] = track.part(episode.env_t, episode.env_t, self._settings.lookback)
            chunk.observation_space.pop(agent, None)
            chunk.action_space.pop(agent, None)
        return chunk

    def _window_of(self, agent: Any, track: Track, field: str, shape: WindowShape) -> Any:
        """From the end of an agent's field, with its open step."""
        buffer = self._buffer_of(agent, track, field)
        store, traits = store_of(buffer), traits_of(buffer)
        store = store.part(max(store.size - shape.k, 0), store.size)
        if track.open is not None and field != "obs":
            values = {"action": track.open.action, "reward": track.hanging_total(), **track.open.extras}
            if field in values:
                store = writing.appended(store, values[field], traits)
        arrays = store if isinstance(store, ArrayStore) else None
        return last_values(arrays, np.array([store.size - 1]), Recent(np.array([store.size]), 1), shape, traits, False)

    def _buffer_of(self, agent: Any, track: Track, field: str) -> InfiniteLookbackBuffer:
        """An agent's field. For an extra that it has yet to give, an empty one like that of an earlier step."""
        if field in fields.ATTRIBUTES or field in track.episode.extra_model_outputs:
            return buffer_at(track.episode, field)
        example = self._last_extras.get(agent) or next(iter(self._last_extras.values()), {})
        buffer = fields.new_field(field, [example.get(field, 0.0)], None, True)
        buffer.pop()
        return buffer

    def _begin(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        """Take a reset."""
        previous = self._undrained.newest
        if previous is not None and previous.env_t and not previous.is_done:
            self._add(previous, final_flags(False, True), previous.env_t, INTERRUPTED)
        elif self._undrained.finished:
            self._deliver()
        episode = MultiAgentEpisode().finalize()
        episode.custom_data["env_index"] = 0
        self._learn_spaces(episode, [*self.env.agents, *observations])
        episode.add_env_reset(observations=observations, infos=infos if self._settings.infos else None)
        undrained = self._undrained._replace(newest=episode)
        returns = dict.fromkeys(self.env.agents, 0.0)
        commit(
            assigning(
                self, _undrained=undrained, _returns=returns, _last_fields={}, _left={}, _checks={}, _blocked=None
            )
        )

    def _running(self) -> MultiAgentEpisode:
        episode = self._undrained.newest
        if episode is None:
            raise needs_reset(NOT_RESET)
        return episode

    def _check(self, actions: Any, extras: dict[Any, dict[str, Any]]) -> tuple[Any, Any]:
        """Check an env step's arguments, and give copies of them that the env cannot change."""
        if self._blocked:
            raise needs_reset(self._blocked)
        settings, episode = self._settings, self._running()
        step = EnvStep.checked(actions=actions, extras=extras)
        for given in extras.values():
            settings.check_extras(given)
        prepare_env_step(episode, step._replace(later=settings.info_fields), episode.env_t + 1)
        for replay, agents in settings.replays():
            atomically(replay, self._check_fit, replay, agents, step)
        return copy_value(step.actions), copy_value(extras)

    def _check_fit(self, replay: ReplayBuffer, agents: list[Any] | None, step: EnvStep) -> None:
        """Refuse now what the replay buffer would refuse once these agents' steps close."""
        ring = ring_of(replay)
        for agent, action in step.actions.items():
            if agents is not None and agent not in agents:
                continue
            if agent not in self._checks:
                self._checks[agent] = StepCheck(None, {"action": self.env.action_space(agent)})
            try:
                decision = self._checks[agent].checked({**step.extras[agent], "action": action}, ring.fields)
                ring.fitted(decision, self._settings.info_fields)
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None

    def _record(self, step: EnvStep, alive: Iterable[Any]) -> None:
        """Store an env step. `alive` are the agents that the env still runs."""
        episode = self._running()
        alive = {agent for agent in alive if not is_done(episode, agent)}
        # Rewards for an agent that is done still count, but it observes no more. One that vanished was cut short.
        running = [agent for agent, track in present_of(episode).items() if track.ended is None]
        vanished = {agent: (False, True) for agent in running if agent not in alive}
        observations = {agent: value for agent, value in step.observations.items() if not is_done(episode, agent)}
        step = step._replace(observations=observations, ends=vanished | step.ends, goes_on=bool(alive))
        self._learn_spaces(episode, step.agents(()))
        self._add(episode, step, episode.env_t + 1, ENDED)

    def _add(self, episode: MultiAgentEpisode, step: EnvStep, now: int, blocked_if_done: str) -> None:
        settings = self._settings
        if settings.info_fields:
            step = step._replace(later=settings.info_fields, closing=partial(self._closing_fields, step))
        if not settings.infos:
            step = step._replace(infos={})
        replays = settings.replays()
        if not replays:
            commit(prepare_env_step(episode, step, now), self._prepare_totals(episode, step, blocked_if_done))
            return self._deliver() if episode.is_done else None
        episode = episode.fork()  # The replay buffer may still refuse the step.
        commit(prepare_env_step(episode, step, now))
        forget = assigning(self, _undrained=Undrained(self._going_on(episode, end_of(episode, settings.lookback)), []))
        writes = forget, self._prepare_totals(episode, step, blocked_if_done)

        def add() -> None:
            plans = [atomically(replay, plan_add, replay, episode, agents) for replay, agents in replays]
            commit(*[plan.write for plan in plans], *writes)

        all_locked([lock_of(replay) for replay, _ in replays], add)

    def _prepare_totals(self, episode: MultiAgentEpisode, step: EnvStep, blocked_if_done: str) -> Write:
        """What the recorder itself notes of a step, once the episode has it."""
        returns = {agent: self._returns.get(agent, 0.0) + fields.summand(r) for agent, r in step.rewards.items()}
        extras = {agent: given for agent, given in step.extras.items() if given}
        if len(self._ended) > stats.MOST_EPISODES * 1.01:  # Not for each episode, as it moves all the others.
            del self._ended[: -stats.MOST_EPISODES]
        ended, finished = len(self._ended), len(self._undrained.finished)

        def write() -> None:
            self._returns.update(returns)
            self._last_extras.update(extras)
            if episode.is_done:
                self._ended[ended:] = [(self._returns, episode.env_t)]
            if episode.is_done and not self._settings.replays():
                self._undrained.finished[finished:] = [episode]
            self._blocked = blocked_if_done if episode.is_done else None

        return write

    def _closing_fields(self, step: EnvStep, agent: Any) -> dict[str, Any]:
        """The info fields of the step of this agent that closes."""
        if agent in step.infos or not step.ends.get(agent, step.ends_all):
            self._last_fields[agent] = copy_value(self._settings.fields_of(step.infos.get(agent)))
            return self._last_fields[agent]
        # The env said nothing of a step that an end closed, so it has zeros, as its reward is.
        known = self._last_fields.get(agent) or next(iter(self._last_fields.values()), {})
        return {name: np.zeros_like(known.get(name, 0.0)) for name in self._settings.info_fields}

    def _learn_spaces(self, episode: MultiAgentEpisode, agents: Iterable[Any]) -> None:
        for agent in agents:
            if agent not in episode.action_space and not is_done(episode, agent):
                episode.observation_space[agent] = self.env.observation_space(agent)
                episode.action_space[agent] = self.env.action_space(agent)

    def _described_spaces(self) -> dict[Any, Any]:
        env = self.env
        kinds = {"observations": env.observation_space, "actions": env.action_space}
        agents = getattr(env, "possible_agents", ())
        return {f"the {kind} of {agent!r}": space_of(agent) for agent in agents for kind, space_of in kinds.items()}

    def _own_state(self) -> dict[str, Any]:
        newest, finished = self._undrained
        episodes = finished if newest is None or (finished and finished[-1] is newest) else [*finished, newest]
        return {
            "episodes": [episode.get_state() for episode in episodes],  # The last is the newest.
            "finished": len(finished),
            "left": {agent: track.state(True) for agent, track in self._left.items()},
            **{name: getattr(self, f"_{name}") for name in _PLAIN_ATTRIBUTES},
        }

    def _prepare_own_state(self, state: Mapping[str, Any]) -> Write:
        episodes = list(map(MultiAgentEpisode.from_state, state["episodes"]))
        return assigning(
            self,
            _undrained=Undrained(episodes[-1] if episodes else None, episodes[: state["finished"]]),
            _left={agent: Track.restored(track, True) for agent, track in state["left"].items()},
            _checks={},
            **{f"_{name}": state[name] for name in _PLAIN_ATTRIBUTES},
        )

    def _branch_off(self, was_fed: bool) -> None:
        newest = self._undrained.newest
        if newest is not None and not newest.is_done:
            rename(newest, new_id())
