"""`AgentsCollector`: the engine that takes in the steps of several agents, who act together or in turns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lookback.batches.source import Pad
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.store import appended
from lookback.commits import Write, all_locked, commit, hand_over, nothing
from lookback.episodes import fields
from lookback.episodes.episode import new_id
from lookback.episodes.multi_agent.env_step import EnvStep, final_flags
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.multi_agent.track import Track
from lookback.items.layout import layout_of_space
from lookback.items.ragged import bytes_in
from lookback.items.values import Array, copy_value
from lookback.packed.episodes import Episodes
from lookback.recording import progress
from lookback.recording.engine import Drain, Engine, Shipment
from lookback.recording.multi_agent.replay_writer import AgentsWriter
from lookback.recording.multi_agent.shipments import work_for
from lookback.recording.settings import ENDED, INTERRUPTED, NOT_RESET, Settings, needs_reset
from lookback.recording.windows import WindowShape, last_values
from lookback.storage.arrays import ArrayStore
from lookback.text import printable

if TYPE_CHECKING:
    from lookback.recording.delivery import Delivery

_MOST_KEPT_STEPS = 256  # An episode keeps so many env steps that are in a replay buffer already, and is then trimmed.


class Undrained(NamedTuple):
    """The episodes that a collector holds. A drain makes a new one, so that it can be undone.

    Attributes:
        newest: The running episode, or the last one if none is running. Windows read from it.
        finished: The episodes that have ended since the last drain.
        is_discarded: Whether the newest is not to be handed out.
    """

    newest: MultiAgentEpisode | None
    finished: list[MultiAgentEpisode]
    is_discarded: bool = False


class AgentsCollector(Engine[MultiAgentEpisode]):
    """Builds a `MultiAgentEpisode` for a PettingZoo recorder. It asks the env only for its agents and their spaces.

    Attributes:
        _returns: Each agent's return in the newest episode.
        _ended: The returns and the length of each episode that `stats` has yet to give.
        _last_fields: Each agent's newest info fields.
        _last_extras: Each agent's newest extras. They give an extra's window its shape in a new episode.
        _left: The ends of the agents that the newest chunk leaves out, for their windows.
    """

    def __init__(self, env: Any, settings: Settings) -> None:
        super().__init__(settings)
        self._env = env
        possible = getattr(env, "possible_agents", settings.by_agent)  # Some envs make agents up as they go.
        for agent in settings.by_agent:
            if agent not in possible:
                raise ValueError(printable(f"into: expected possible_agents, {list(possible)}; found {agent!r}"))
        if settings.dataset is not None:
            self._check_agents_are_alike()
        self._writers = [AgentsWriter(replay, agents) for replay, agents in settings.replays()]
        self._undrained: Undrained = Undrained(None, [])
        self._returns: dict[Any, Any] = {}
        self._ended: list[tuple[dict[Any, Any], int]] = []
        self._last_fields: dict[Any, dict[str, Any]] = {}
        self._last_extras: dict[Any, dict[str, Any]] = {}
        self._left: dict[Any, Track] = {}

    @property
    def t(self) -> dict[Any, int]:
        """The actions so far of each agent in the running episode: 0 on a first observation."""
        tracks = self._guard.read(self._observed)
        return {agent: track.episode.t + (track.open is not None) for agent, track in tracks.items()}

    def window(self, k: int, field: str, *, pad: Pad, one_hot_discrete: bool) -> dict[Any, Any]:
        """The last `k` of each agent's own values of a field, padded before its first."""
        if self._undrained.newest is None:
            raise needs_reset(NOT_RESET)
        extras = {name for given in self._last_extras.values() for name in given}
        shape = self._settings.check_window(k, field, pad, one_hot_discrete, extras)
        tracks = self._guard.read(self._observed)
        return {agent: self._window_of(agent, track, field, shape) for agent, track in tracks.items()}

    def stats(self) -> dict[str, Any]:
        """The `return` by agent, the `length` in env steps and the `env_index` of the episodes that ended."""
        return self._guard.write(self._take_stats)

    # Taking steps in.

    def _restart(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        """Take a reset. An episode that was running ends as truncated."""
        episode = MultiAgentEpisode().finalize()
        episode.custom_data["env_index"] = 0
        self._learn_spaces(episode, [*self._env.agents, *observations])
        episode.add_env_reset(observations=observations, infos=infos if self._settings.infos else None)
        undrained, returns = Undrained(episode, self._undrained.finished), dict.fromkeys(self._env.agents, 0.0)
        for writer in self._writers:
            writer.forget_agents()

        def write() -> None:
            self._undrained, self._returns, self._blocked = undrained, returns, None
            self._last_fields, self._left = {}, {}

        self._truncate(write)

    def _truncate(self, afterwards: Write = nothing) -> None:
        """End the running episode where it is, if there is one."""
        episode = self._undrained.newest
        if episode is not None and episode.env_t and not episode.is_done:
            self._add(episode, final_flags(False, True), episode.env_t, INTERRUPTED, afterwards)
        else:
            commit(afterwards)

    def _checked_decision(self, actions: Any, extras: dict[Any, dict[str, Any]]) -> tuple[Any, Any]:
        """Check an env step's arguments, and give copies of them that the env cannot change."""
        if self._blocked:
            raise needs_reset(self._blocked)
        settings, episode = self._settings, self._newest()
        settings.check_dataset()
        step = EnvStep.checked(actions=actions, extras=extras)
        step.later, step.ragged = settings.info_fields, settings.ragged
        for given in extras.values():
            settings.check_extras(given)
        episode._stage_env_step(step, episode.env_t + 1)
        for writer in self._writers:
            writer.replay._guard.write(writer.check_actions, step, self._env.action_space, settings.info_fields)
        return copy_value(step.actions), copy_value(extras)

    def _add_outcome(self, step: EnvStep, alive: Iterable[Any]) -> bool:
        """Take an env step, and say whether `_deliver` now has work. The env still runs the agents in `alive`."""
        episode = self._newest()
        alive = {agent for agent in alive if not episode._is_agent_done(agent)}
        # Rewards for an agent that is done still count, but it observes no more. One that vanished was cut short.
        running = [agent for agent, track in episode._present.items() if track.ended is None]
        step.ends = {agent: (False, True) for agent in running if agent not in alive} | step.ends
        step.observations = {a: value for a, value in step.observations.items() if not episode._is_agent_done(a)}
        step.goes_on = bool(alive)
        self._learn_spaces(episode, step.agents(()))
        if self._delivery is not None:
            self._delivery.note_steps(1, bytes_in([step.observations, step.actions, step.extras, step.infos]))
        self._add(episode, step, episode.env_t + 1, ENDED)
        return self._delivery is not None and (self._blocked == ENDED or self._delivery.is_due)

    def _add(
        self, episode: MultiAgentEpisode, step: EnvStep, now: int, blocked_if_done: str, afterwards: Write = nothing
    ) -> None:
        settings = self._settings
        step.ragged = settings.ragged
        if settings.info_fields:
            step.later, step.closing = settings.info_fields, partial(self._closing_fields, replace(step))
        if not settings.infos or self._writers:
            step.infos = {}
        note = partial(self._plan_totals, step, blocked_if_done)
        if not self._writers:
            return commit(episode._stage_env_step(step, now).write, note(episode), afterwards)
        guards = [writer.replay._guard for writer in self._writers]
        for guard in guards:
            if guard.is_in_use():
                raise guard.refusal()
        all_locked(
            [guard.lock for guard in guards], partial(self._add_with_replay, episode, step, now, note, afterwards)
        )

    def _add_with_replay(
        self,
        episode: MultiAgentEpisode,
        step: EnvStep,
        now: int,
        note: Callable[[MultiAgentEpisode], Write],
        afterwards: Write,
    ) -> None:
        """Add an env step to the episode and to the replay buffers, or to none of them."""
        if len(episode) >= _MOST_KEPT_STEPS:
            episode = self._trimmed(episode)
            self._undrained = Undrained(episode, [])
        staged = episode._stage_env_step(step, now)
        plans = [plan for writer in self._writers if (plan := writer.plan(staged)) is not None]
        if len(plans) == len(self._writers):
            return commit(*[plan.write for plan in plans], staged.write, note(episode), afterwards)
        chunk = self._trimmed(episode)  # A copy, as a buffer may still refuse it.
        commit(chunk._stage_env_step(step, now).write)
        adds = [writer.replay._plan_add(chunk, writer.agents) for writer in self._writers]
        keep = partial(setattr, self, "_undrained", Undrained(self._trimmed(chunk), []))
        commit(*[add.write for add in adds], keep, note(chunk), afterwards)

    def _plan_totals(self, step: EnvStep, blocked_if_done: str, episode: MultiAgentEpisode) -> Write:
        """The write of what the collector itself notes of a step, for once the episode has it."""
        totals, finished = self._returns, self._undrained.finished
        returns = {agent: totals.get(agent, 0.0) + fields.summand(reward) for agent, reward in step.rewards.items()}
        extras = {agent: given for agent, given in step.extras.items() if given}
        if len(self._ended) > progress.MOST_EPISODES * 1.01:  # Not for each episode, as it moves all the others.
            del self._ended[: -progress.MOST_EPISODES]
        ended_count, finished_count, is_kept = len(self._ended), len(finished), not self._undrained.is_discarded

        def write() -> None:
            totals.update(returns)
            self._last_extras.update(extras)
            if episode.is_done and is_kept:
                self._ended[ended_count:] = [(totals, episode.env_t)]
            if episode.is_done and is_kept and not self._writers:
                finished[finished_count:] = [episode]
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
            if agent not in episode.action_space and not episode._is_agent_done(agent):
                episode.observation_space[agent] = self._env.observation_space(agent)
                episode.action_space[agent] = self._env.action_space(agent)

    def _newest(self) -> MultiAgentEpisode:
        episode = self._undrained.newest
        if episode is None:
            raise needs_reset(NOT_RESET)
        return episode

    def _check_agents_are_alike(self) -> None:
        """Refuse agents of several shapes, or a dataset would refuse the first episode once it has been played."""
        env = self._env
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

    # Labels, and discarding.

    def _label(self, envs: Any, ended: bool | None, labels: dict[str, Any]) -> None:
        self._check_one_env(envs, ended)
        episode, own = self._newest(), self._own_labels(labels)
        has_left = episode.is_done and not self._is_finished(episode) and not self._undrained.is_discarded
        self._label_stored({0: own} if has_left else {}, partial(episode.custom_data.update, own))

    def _discard(self, envs: Any, ended: bool | None) -> None:
        self._check_one_env(envs, ended)
        episode, (_, finished, is_discarded) = self._newest(), self._undrained
        if is_discarded:
            return
        is_finished = self._is_finished(episode)
        has_left = episode.is_done and not is_finished
        stored = self._stored_ends("discard", [0] if has_left else [])
        undrained = Undrained(episode, finished[:-1] if is_finished else finished, True)
        ended_stats = self._ended[:-1] if episode.is_done else self._ended  # It is their last, unless they were taken.

        def write() -> None:
            self._undrained, self._ended = undrained, ended_stats

        self._discard_stored(stored, [0] if episode.env_t_started and not has_left else [], write)

    def _is_finished(self, episode: MultiAgentEpisode) -> bool:
        """Whether the newest episode has ended, and has yet to be drained."""
        return any(episode is last for last in self._undrained.finished[-1:])

    # Handing out.

    def _plan_drain(self, running: bool, packed: bool) -> Drain:
        newest, finished, is_discarded = self._undrained
        episodes = list(finished)
        if newest is not None and running and len(newest) and not newest.is_done:
            episodes += [] if is_discarded else [newest]
            newest = self._going_on(newest, newest.cut(self._settings.lookback))
        elif episodes and episodes[-1] is newest:  # What is handed out is the caller's, so windows read from a copy.
            newest = self._trimmed(episodes[-1])
        return Drain(Episodes(episodes) if packed else episodes, Undrained(newest, [], is_discarded))

    def _plan_shipment(self, delivery: Delivery, running: bool, is_closing: bool) -> Shipment:
        drain, newest = self._plan_drain(running, False), self._undrained.newest
        shows = is_closing and (delivery.mark.has_takes or bool(delivery.mark.shown))
        if not (drain.episodes or shows):
            return Shipment(None, drain.rest)
        return Shipment(
            work_for(delivery, drain.episodes, newest if is_closing else None), drain.rest, delivery.start_block
        )

    def _take_stats(self) -> dict[str, Any]:
        ended = self._ended[-progress.MOST_EPISODES :]
        known = {agent: total for returns, _ in ended for agent, total in returns.items()}
        by_agent = {
            agent: np.array([returns.get(agent, np.zeros_like(total)) for returns, _ in ended], float)
            for agent, total in known.items()
        }
        lengths = np.array([length for _, length in ended], np.int64)
        columns = {"return": by_agent, "length": lengths, "env_index": np.zeros_like(lengths)}
        return hand_over(columns, self, "_ended", [])

    def _trimmed(self, episode: MultiAgentEpisode) -> MultiAgentEpisode:
        """A copy of an episode's end, with no steps but the lookback."""
        return self._going_on(episode, episode._end(self._settings.lookback))

    def _going_on(self, episode: MultiAgentEpisode, chunk: MultiAgentEpisode) -> MultiAgentEpisode:
        """The chunk that follows an episode, with nothing of the agents that have left."""
        for agent in episode._tracks.keys() - chunk._tracks.keys():
            if agent not in self._left:
                track = episode._tracks[agent]
                self._left[agent] = track.part(episode.env_t, episode.env_t, self._settings.lookback)
            chunk.observation_space.pop(agent, None)
            chunk.action_space.pop(agent, None)
        return chunk

    # Windows.

    def _all_tracks(self) -> dict[Any, Track]:
        newest = self._undrained.newest
        held = {} if newest is None else newest._tracks
        return self._left | {agent: track for agent, track in held.items() if agent not in self._left}

    def _observed(self) -> dict[Any, Track]:
        return {agent: track for agent, track in self._all_tracks().items() if track.arrived}

    def _window_of(self, agent: Any, track: Track, field: str, shape: WindowShape) -> Any:
        """The window at the end of an agent's field, which includes its open step."""
        buffer = self._buffer_of(agent, track, field)
        store, spec = buffer._store, buffer._spec
        store = store.part(max(store.size - shape.k, 0), store.size)
        if track.open is not None and field != "obs":
            values = {"action": track.open.action, "reward": track.hanging_total(), **track.open.extras}
            if field in values:
                store = appended(store, values[field], spec)
        arrays = store if isinstance(store, ArrayStore) else None
        return last_values(arrays, partial(_last_rows, store.size), np.array([store.size]), False, shape, spec, False)

    def _buffer_of(self, agent: Any, track: Track, field: str) -> InfiniteLookbackBuffer:
        """An agent's field. For an extra that it has yet to give, an empty one like that of an earlier step."""
        if field in fields.ATTRIBUTES or field in track.episode.extra_model_outputs:
            return track.episode._buffer_at(field)
        example = self._last_extras.get(agent) or next(iter(self._last_extras.values()), {})
        buffer = fields.new_field(field, [example.get(field, 0.0)], None, True)
        buffer.pop()
        return buffer

    # Forks and saved states.

    def _described_spaces(self) -> dict[Any, Any]:
        env = self._env
        kinds = {"observations": env.observation_space, "actions": env.action_space}
        agents = getattr(env, "possible_agents", ())
        return {f"the {kind} of {agent!r}": space_of(agent) for agent in agents for kind, space_of in kinds.items()}

    def _state(self) -> dict[str, Any]:
        newest, finished, is_discarded = self._undrained
        episodes = finished if newest is None or (finished and finished[-1] is newest) else [*finished, newest]
        return {
            "episodes": [episode.get_state() for episode in episodes],  # The last is the newest.
            "finished": len(finished),
            "is_discarded": is_discarded,
            "left": {agent: track.state(True) for agent, track in self._left.items()},
            "returns": self._returns,
            "last_fields": self._last_fields,
            "last_extras": self._last_extras,
            "ended": self._ended,
        }

    def _plan_restore(self, state: Mapping[str, Any]) -> Write:
        episodes = list(map(MultiAgentEpisode.from_state, state["episodes"]))
        newest, finished = episodes[-1] if episodes else None, episodes[: state["finished"]]
        undrained = Undrained(newest, finished, state.get("is_discarded", False))
        left = {agent: Track.restored(track, True) for agent, track in state["left"].items()}
        returns, ended = state["returns"], state["ended"]
        last_fields, last_extras = state["last_fields"], state["last_extras"]

        def write() -> None:
            self._undrained, self._left, self._returns, self._ended = undrained, left, returns, ended
            self._last_fields, self._last_extras = last_fields, last_extras

        return write

    def _left_out_of_forks(self) -> list[Any]:
        return [self._writers]

    def _branch_off(self, had_replay: bool) -> None:
        self._writers, newest = [], self._undrained.newest
        if newest is not None and had_replay:
            self._undrained = Undrained(newest := self._trimmed(newest), [])
        if newest is not None and not newest.is_done:
            newest._rename(new_id())


def _last_rows(size: int, k: int, longest: int) -> Array:
    """The last `k` rows of one agent's store of that size."""
    return np.arange(size - k, size)[None]
