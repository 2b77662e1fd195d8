"""Reading and overwriting the fields of a multi-agent episode, by env step or by each agent's own steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, overload

from lookback.arguments import mapping
from lookback.buffers.buffer import prepare_set, store_of
from lookback.buffers.indexing import Indices
from lookback.commits import Write, commit
from lookback.episodes import fields
from lookback.episodes.access import prepare_set_extra
from lookback.episodes.lifecycle import Episode
from lookback.episodes.multi_agent import series
from lookback.episodes.multi_agent.agent_ids import NAMED_ERRORS, agent_list, naming
from lookback.episodes.multi_agent.common import COMMON, CommonInfos
from lookback.episodes.multi_agent.departed import Departed
from lookback.episodes.multi_agent.series import Query, Series
from lookback.episodes.multi_agent.track import Track
from lookback.episodes.single import SingleAgentEpisode

if TYPE_CHECKING:
    from typing_extensions import Unpack

ByAgent: TypeAlias = dict[Any, Any]

_LATEST = Query(-1, env_steps=True, from_lookback=False, fill=None, one_hot=False, return_list=False, copy=True)


class Options(TypedDict, total=False):
    env_steps: bool
    neg_index_as_lookback: bool
    fill: Any
    copy: bool


class OneHotOptions(Options, total=False):
    one_hot_discrete: bool


class AgentAccess(Episode):
    """The getters and setters of `MultiAgentEpisode`.

    A getter gives a dict by agent, for all agents or those in `agent_ids`. Indices count env steps, and an agent with
    nothing at a step is left out of it, or gets the `fill`. With `env_steps=False` they count each agent's own steps.
    With `return_list=True` the result is a list with one such dict per env step. Other arguments are the buffer's.
    """

    __slots__ = ("_common", "_departed", "_lookback", "_present", "_tracks", "agent_episodes", "env_t", "env_t_started")

    agent_episodes: dict[Any, SingleAgentEpisode]
    env_t: int
    env_t_started: int
    _lookback: int
    _tracks: dict[Any, Track]
    _present: dict[Any, Track]  # Those that run, and some that ended lately. A step goes through no others.
    _common: CommonInfos
    _departed: Departed

    @overload
    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[OneHotOptions],
    ) -> ByAgent: ...
    @overload
    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[True],
        **options: Unpack[OneHotOptions],
    ) -> list[ByAgent]: ...
    @overload
    def get_observations(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[OneHotOptions]
    ) -> ByAgent | list[ByAgent]: ...
    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Observations by agent. Env step 0 holds those of the reset."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, one_hot_discrete, return_list, copy)
        if type(indices) is int and agent_ids is None and fill is None and query == _LATEST:
            now = self.env_t  # Actors ask for this on every step.
            return {
                agent: store_of(track.episode.observations).newest()
                for agent, track in self._present.items()
                if track.seen and track.seen[-1] == now
            }
        return self._get(self._series(series.observations, agent_ids, query), 1, query)

    @overload
    def get_infos(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ByAgent: ...
    @overload
    def get_infos(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: Literal[True], **options: Unpack[Options]
    ) -> list[ByAgent]: ...
    @overload
    def get_infos(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[Options]
    ) -> ByAgent | list[ByAgent]: ...
    def get_infos(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Infos by agent, one for each observation. By env steps, those under "__common__" come with them."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        by_agent = self._series(series.infos, agent_ids, query)
        is_asked = agent_ids is None or COMMON in agent_list(agent_ids, self._tracks)
        if self._common.times and env_steps and is_asked:
            by_agent[COMMON] = Series(fields.infos_field(self._common.infos, 0), self._common.times)
        return self._get(by_agent, 1, query)

    @overload
    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[OneHotOptions],
    ) -> ByAgent: ...
    @overload
    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[True],
        **options: Unpack[OneHotOptions],
    ) -> list[ByAgent]: ...
    @overload
    def get_actions(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[OneHotOptions]
    ) -> ByAgent | list[ByAgent]: ...
    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Actions by agent, each at the env step of the observation that it answers. Open steps are included."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, one_hot_discrete, return_list, copy)
        return self._get(self._series(series.actions, agent_ids, query), 0, query)

    @overload
    def get_rewards(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ByAgent: ...
    @overload
    def get_rewards(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: Literal[True], **options: Unpack[Options]
    ) -> list[ByAgent]: ...
    @overload
    def get_rewards(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[Options]
    ) -> ByAgent | list[ByAgent]: ...
    def get_rewards(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """The reward of each step, at the env step of its observation. An open step shows what it has earned so far."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        return self._get(self._series(series.rewards, agent_ids, query), 0, query)

    @overload
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ByAgent: ...
    @overload
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[True],
        **options: Unpack[Options],
    ) -> list[ByAgent]: ...
    @overload
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: bool,
        **options: Unpack[Options],
    ) -> ByAgent | list[ByAgent]: ...
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """The extra field `key` of the agents that have it; with no key, a dict of all of each agent's."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        keys: dict[Any, Any] = {}
        for track in self._tracks.values():
            keys.update(track.episode.extra_model_outputs)
            keys.update(track.open.extras if track.open else {})

        def of(key: Any) -> Any:
            return self._get(self._series(partial(series.extra, key), agent_ids, query), 0, query)

        if key is not None:
            if key not in keys and any(track.acted for track in self._tracks.values()):
                raise KeyError(f"no agent of episode {self.id_} has the extra output {key!r}, only {list(keys)}")
            return of(key)
        result = self._get({}, 0, query)
        for name in keys:
            found = of(name)
            for merged, by_agent in zip(result, found, strict=True) if return_list else [(result, found)]:
                for agent, value in by_agent.items():
                    merged.setdefault(agent, {})[name] = value
        return result

    def set_observations(
        self, *, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite observations from a dict by agent. Indices count each agent's own closed steps, in every setter."""
        self._set(new_data, lambda e, data: prepare_set(e.observations, data, at_indices, neg_index_as_lookback))

    def set_actions(
        self, *, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite actions from a dict by agent."""
        self._set(new_data, lambda e, data: prepare_set(e.actions, data, at_indices, neg_index_as_lookback))

    def set_rewards(
        self, *, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite rewards from a dict by agent."""
        self._set(new_data, lambda e, data: prepare_set(e.rewards, data, at_indices, neg_index_as_lookback))

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite or add an extra field from a dict by agent."""
        self._set(new_data, lambda e, data: prepare_set_extra(e, key, data, at_indices, neg_index_as_lookback))

    def _set(self, new_data: Any, prepare: Callable[[SingleAgentEpisode, Any], Write]) -> None:
        writes = []
        for agent, data in mapping(new_data, "new_data").items():
            if agent not in self.agent_episodes:
                raise KeyError(f"episode {self.id_} has no agent {agent!r}, only {list(self.agent_episodes)}")
            try:
                writes.append(prepare(self.agent_episodes[agent], data))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        commit(*writes)

    def _series(self, of: Callable[[Track], Series | None], agent_ids: Any, query: Query) -> dict[Any, Series]:
        """With a fill, an agent that has no items here gets that, if it has departed or was asked for."""
        if agent_ids is not None:
            agents = agent_list(agent_ids, self._tracks)
        elif query.fill is not None:
            agents = list({**dict(self._departed.items()), **self.agent_episodes})
        else:
            agents = list(self._present if query.is_newest() else self.agent_episodes)
        found = {}
        for agent in agents:
            if agent in self.agent_episodes:
                found[agent] = of(self._tracks[agent])
            elif query.fill is not None and agent != COMMON:
                found[agent] = of(Track(self._blank_of(agent)))
        return {agent: own for agent, own in found.items() if own is not None}

    def _blank_of(self, agent: Any) -> SingleAgentEpisode:
        """An episode with no items, which gives the shapes of an agent's."""
        raise NotImplementedError

    def _get(self, by_agent: dict[Any, Series], more: int, query: Query) -> Any:
        """`more` is 1 for the fields that have one more item than there are steps."""
        if not query.env_steps:
            return series.by_own_steps(by_agent, query)
        if not self.agent_episodes and not by_agent:
            return [] if query.return_list else {}
        times = range(self.env_t_started - self._lookback, self.env_t + more)
        return series.by_env_steps(by_agent, query, times, self._lookback)


tracks_of: Callable[[AgentAccess], dict[Any, Track]] = attrgetter("_tracks")
present_of: Callable[[AgentAccess], dict[Any, Track]] = attrgetter("_present")
common_of: Callable[[AgentAccess], CommonInfos] = attrgetter("_common")
env_lookback_of: Callable[[AgentAccess], int] = attrgetter("_lookback")


def hold_tracks(episode: AgentAccess, tracks: dict[Any, Track]) -> None:
    """Give an episode, whose env times are set, all its tracks."""
    episode._tracks = tracks
    episode._present = {agent: track for agent, track in tracks.items() if track.is_present_at(episode.env_t)}
    episode.agent_episodes = {agent: track.episode for agent, track in tracks.items() if track.arrived}


def admit(episode: AgentAccess, changed: dict[Any, Track]) -> None:
    """The write that follows a change to these tracks, which may be new. It leaves the others alone."""
    observed = [agent for agent, track in changed.items() if track.arrived and agent not in episode.agent_episodes]
    is_out_of_turn = any(agent in episode._tracks for agent in observed)  # It was paid before it first observed.
    episode._tracks.update(changed)
    if is_out_of_turn:
        return hold_tracks(episode, episode._tracks)
    episode.agent_episodes.update({agent: changed[agent].episode for agent in observed})
    present = episode._present | changed
    episode._present = {agent: track for agent, track in present.items() if track.is_present_at(episode.env_t)}


def set_env_times(episode: AgentAccess, start: int, stop: int, lookback: int) -> None:
    episode.env_t_started = start
    episode.env_t = stop
    episode._lookback = lookback
