"""Adding a reset or a step to a single-agent episode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from time import time
from typing import Any, TypeAlias

from lookback.arguments import flag, mapping
from lookback.buffers.buffer import InfiniteLookbackBuffer, prepare_append, prepare_store, store_of
from lookback.buffers.writing import is_unset
from lookback.commits import Write, assigning, commit, together
from lookback.episodes import fields
from lookback.episodes.access import ExtraFields, FieldAccess, prepare_extras
from lookback.episodes.fields import NO_INFO
from lookback.episodes.lifecycle import refused_step
from lookback.items.steps import check_same_extras
from lookback.storage.arrays import ArrayStore, joint_stager
from lookback.storage.objects import ObjectList

Extras: TypeAlias = dict[Any, InfiniteLookbackBuffer]


class Appending(FieldAccess):
    """`add_env_reset` and `add_env_step` of `SingleAgentEpisode`.

    Most steps need no conversion. `_stage` writes such a step to the spare rows of observations, actions and rewards in
    one generated call. Any other step takes the general way, which makes room and then a new `_stage`.
    """

    __slots__ = ("_stage",)

    _stage: Callable[..., bool | None] | None

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        """Store what `env.reset` returned."""
        self._check_can_reset(self.is_reset)
        commit(prepare_observation(self, observation, infos), assigning(self, _start_time=time()))

    def add_env_step(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        infos: Any = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[Any, Any] | None = None,
    ) -> None:
        """Store an action and what `env.step` returned for it. Every step has the same extra outputs."""
        info = NO_INFO if infos is None or (type(infos) is dict and not infos) else fields.own_info(infos)
        if self.is_terminated or self.is_truncated:
            raise refused_step(self)
        if terminated is False and truncated is False and extra_model_outputs is None and not self._extras:
            o, a, r = self._observations._store, self._actions._store, self._rewards._store
            i, stage = self._infos._store, self._stage
            if stage is not None and stage(o, a, r, i, observation, action, reward, info):
                self._last_step_time = time()
                # No interrupt can split one statement that calls nothing, so this is its own commit.
                o.size, a.size, r.size, i.size, self.t = o.size + 1, a.size + 1, r.size + 1, i.size + 1, self.t + 1
                return
        if not self.is_reset:
            raise refused_step(self)
        flags = assigning(self, is_terminated=flag(terminated, "terminated"), is_truncated=flag(truncated, "truncated"))
        commit(prepare_step(self, observation, action, reward, info, extra_model_outputs), flags)

    def _show_step(self, o: Any, a: Any, r: Any, i: Any, sizes: tuple[int, int, int, int], t: int) -> None:
        """The write of a step that is staged in these stores of observations, actions, rewards and infos."""
        o.size, a.size, r.size, i.size = sizes
        self.t = t
        self._last_step_time = time()

    def _renew_stage(self) -> None:
        stores = [store_of(buffer) for buffer in (self._observations, self._actions, self._rewards)]
        arrays, infos = [store for store in stores if isinstance(store, ArrayStore)], store_of(self._infos)
        self._stage = (
            joint_stager(arrays, infos) if len(arrays) == len(stores) and isinstance(infos, ObjectList) else None
        )


def hold(episode: Appending, buffers: list[InfiniteLookbackBuffer], extra_keys: Any, t_started: int, t: int) -> None:
    """Give a new object its fields, in the order of `buffers_of`."""
    episode._observations, episode._infos, episode._actions, episode._rewards = buffers[:4] if extra_keys else buffers
    extras = ExtraFields(zip(extra_keys, buffers[4:], strict=True)) if extra_keys else ExtraFields()
    extras.actions = buffers[2]
    episode._extras = extras
    episode.t_started = t_started
    episode.t = t
    episode._stage = None


def prepare_observation(episode: Appending, observation: Any, info: Any) -> Write:
    """Add the first observation."""
    info = NO_INFO if info is None else info
    return together([prepare_append(episode._observations, observation), prepare_append(episode._infos, info)])


def prepare_step(episode: Appending, observation: Any, action: Any, reward: Any, info: Any, extras: Any) -> Write:
    """Add a step, whose `info` is already the episode's own."""
    o = episode._observations._store
    a = episode._actions._store
    r = episode._rewards._store
    i: Any = episode._infos._store
    stage = episode._stage
    if stage is not None and stage(o, a, r, i, observation, action, reward, info):
        show = partial(episode._show_step, o, a, r, i, (o.size + 1, a.size + 1, r.size + 1, i.size + 1), episode.t + 1)
        if extras is None and not episode._extras:
            return show
        if (show_extras := _staged_extras(episode._extras, extras)) is not None:
            return together([show, *show_extras])
    elif stage is not None and _made_room(episode):
        return prepare_step(episode, observation, action, reward, info, extras)
    fields.summand(reward)  # Refuses what is not a number.
    writes = [
        prepare_action(episode, action, extras),
        prepare_append(episode._observations, observation),
        prepare_append(episode._rewards, reward),
        prepare_store(episode._infos, i.extended([info])),
        assigning(episode, t=episode.t + 1, _last_step_time=time()),
    ]
    return together([*writes, episode._renew_stage])


def _made_room(episode: Appending) -> bool:
    """If observations are out of room, grow the other fields with them. Nobody can see that, so it is done at once."""
    buffers = episode._observations, episode._actions, episode._rewards
    stores: list[Any] = list(map(store_of, buffers))
    if not all(type(store) is ArrayStore for store in stores) or stores[0].spare or not stores[0].layout.leaves:
        return False
    spare = (grown := stores[0].with_room(1)).spare
    stores = [grown, *(store.with_room(spare) for store in stores[1:])]
    commit(*map(prepare_store, buffers, stores), episode._renew_stage)
    return True


def prepare_action(episode: Appending, action: Any, extras: Any, later: tuple[Any, ...] = ()) -> Write:
    """Add the half of a step that is known before the env answers. The extras named in `later` are not."""
    extras = mapping(extras, "extra_model_outputs")
    keys = {**extras, **dict.fromkeys(later)} if later else extras
    buffers: Extras = episode._extras
    if not buffers and is_unset(store_of(episode._actions)):  # The first step ever says which extras there are.
        buffers = fields.new_extras(keys, episode.is_finalized)
    check_same_extras(buffers, keys, f"step {episode.t}")
    writes = [prepare_append(episode._actions, action), *(prepare_append(buffers[key], extras[key]) for key in extras)]
    return together([*writes, prepare_extras(episode._extras, buffers)])


def _staged_extras(buffers: Extras, extras: Any) -> list[Write] | None:
    """The writes that show these extras, if none of them needed a conversion."""
    if type(extras) is not dict or extras.keys() != buffers.keys():
        return None
    writes: list[Write] = []
    for key, buffer in buffers.items():
        store = store_of(buffer)
        if not store.stage(extras[key]):
            return None
        writes.append(partial(setattr, store, "size", store.size + 1))
    return writes
