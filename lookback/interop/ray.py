"""A replay buffer over Ray actors, for more data than one machine's memory holds."""

from __future__ import annotations

import contextlib
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import flag, integer, number, optional_module
from lookback.batches.across import sequences_read
from lookback.batches.draws import generator_from, undone_on_error
from lookback.batches.hindsight import Hindsight, sampling_read
from lookback.batches.ids import checked_ids
from lookback.batches.read import Read
from lookback.batches.source import Batch, Ids, Numbers, Offsets, Pad, Seed
from lookback.episodes.selection import AnyEpisodes, episode_list
from lookback.files.checkpoints import PathLike, load, save
from lookback.interop._shard import Shard
from lookback.interop._sharded_draws import ShardedDraw
from lookback.items.spaces import Space, check_space
from lookback.items.values import Array, copy_value
from lookback.replay.priorities import checked_masses
from lookback.replay.updates import ids_of_any_shape
from lookback.storage.compressed import lz4_block

__all__ = ["ShardedReplay"]

_INDEX = "index.npz"


class _Load:
    """`ShardedReplay.load(folder)` starts new shards; `replay.load(folder)` refills those of `replay`."""

    def __get__(self, instance: ShardedReplay | None, owner: type[ShardedReplay]) -> Any:
        function = partial(owner._load, instance)
        function.__doc__ = self.__doc__
        return function


class ShardedReplay:
    """A `ReplayBuffer` split over `shards` Ray actors, with the draws and weights of one big buffer.

    Ray must be running. Any worker can hold this object, and the shards live as long as the process that made it does.
    An episode's chunks go to one shard, and each shard keeps its newest `capacity / shards` steps.
    """

    def __init__(
        self,
        capacity: int,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        shards: int,
        alpha: float = 0.0,
        seed: int | None = None,
        compress: bool = False,
    ) -> None:
        shards = integer(shards, "shards", 1)
        self._alpha = number(alpha, "alpha", most=math.inf)
        self._capacity = capacity = integer(capacity, "capacity", shards)
        spaces = check_space(observation_space, "observation_space"), check_space(action_space, "action_space")
        if flag(compress, "compress"):
            lz4_block()
        self._generator = np.random.default_rng(None if seed is None else integer(seed, "seed"))
        actor = _ray().remote(num_cpus=0, scheduling_strategy="SPREAD")(Shard)
        settings = {"alpha": self._alpha, "compress": compress}
        self._shards = [actor.remote((capacity + index) // shards, *spaces, **settings) for index in range(shards)]
        self._odds = np.ones(shards)  # Until a draw has told them, any shard may have all steps.
        len(self)  # Waits until they have started.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._generator = np.random.default_rng()  # Else every task that is handed a copy would make the same draws.

    def add(self, episodes: AnyEpisodes, *, priorities: Numbers | None = None) -> Array:
        """As `ReplayBuffer.add`. If any shard refuses its part, none stores anything."""
        listed, count = episode_list(episodes), len(self._shards)
        owners = np.array([zlib.crc32(str(episode.id_).encode()) % count for episode in listed], np.int64)
        parts = [[listed[place] for place in np.flatnonzero(owners == index)] for index in range(count)]
        of_steps = owners.repeat(np.array([episode.agent_steps() for episode in listed], np.int64))
        masses = None if priorities is None else checked_masses(priorities, len(of_steps), self._alpha, "step")
        shared = [_ray().put(part) if part else part for part in parts]
        fields = [found for found in self._call("check_add", [(part,) for part in shared]) if found is not None]
        for other in fields[1:]:
            if other != fields[0]:
                raise ValueError(f"expected the same fields and shapes in all steps, found {fields[0]} and {other}")
        arguments = [
            (shared[index], None if masses is None else masses[of_steps == index]) if parts[index] else None
            for index in range(count)
        ]
        ids = np.full(len(of_steps), -1)
        for index, own in enumerate(self._call("add", arguments)):
            if own is not None:
                ids[of_steps == index] = np.where(own < 0, -1, own * count + index)
        if masses is not None:
            self._call("raise_highest", [(float(masses[ids >= 0].max(initial=0)),)] * count)
        return ids

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: Pad = "zeros",
        beta: float = 0.4,
        keys: Iterable[str] | None = None,
        offsets: Mapping[str, Offsets] | None = None,
        hindsight: Hindsight | None = None,
        rng: Seed = None,
    ) -> Batch:
        """As `ReplayBuffer.sample`. Ids are unique, but not in the order of adding."""
        read = sampling_read(hindsight, n_step, gamma, summed, stack, pad, keys, offsets)
        return self._sample(read, batch_size, beta, rng)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        full: bool = False,
        across: bool = False,
        stack: int = 1,
        pad: Pad = "zeros",
        beta: float = 0.4,
        keys: Iterable[str] | None = None,
        rng: Seed = None,
    ) -> Batch:
        """As `ReplayBuffer.sample_sequences`. With `across`, a row goes on with the next episode of its shard."""
        return self._sample(sequences_read(length, burn_in, full, across, stack, pad, keys), batch_size, beta, rng)

    def update(self, ids: int | Numbers, /, **fields: Any) -> None:
        """As `ReplayBuffer.update`. If any shard refuses its part, none changes."""
        given = ids_of_any_shape(ids)
        local, owners = np.divmod(given, len(self._shards))
        shared = _ray().put(copy_value(fields, keep_objects=True))
        is_own = [(owners == index) & (given != -1) for index in range(len(self._shards))]
        parts = [(np.where(own, local, -1), shared) if own.any() else None for own in is_own]
        if (given < -1).any():
            raise KeyError(f"step {given.min()} is not stored; an id is 0 or more, or -1 for none")
        self._call("check_fields", parts)
        self._call("update_fields", parts)

    def update_priorities(self, ids: Ids, priorities: Numbers) -> None:
        """As `ReplayBuffer.update_priorities`."""
        local, owners = np.divmod(checked_ids(ids), len(self._shards))  # The id -1 stays -1 in the last shard.
        masses = checked_masses(priorities, len(local), self._alpha)
        parts = [(local[owners == index], masses[owners == index]) for index in range(len(self._shards))]
        highest = max(self._call("check_update", parts))
        self._call("update", [(*part, highest) for part in parts])

    def save(self, folder: PathLike) -> None:
        """Write a file per shard to a folder that all of them can reach. An earlier save stays whole until the end."""
        folder, tag = os.path.abspath(folder), os.urandom(4).hex()
        os.makedirs(folder, exist_ok=True)
        names, earlier = [f"shard-{index}-{tag}.npz" for index in range(len(self._shards))], _saved_files(folder)
        is_saved = False
        try:
            self._call("save", [(os.path.join(folder, name),) for name in names])
            settings = {
                "capacity": self._capacity,
                "alpha": self._alpha,
                "generator": self._generator.bit_generator.state,
            }
            save(os.path.join(folder, _INDEX), {"files": names, **settings})
            is_saved = True
        finally:
            is_saved = is_saved or _saved_files(folder) == names  # An error may come after the index is in place.
            for name in earlier if is_saved else names:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, name))

    load = _Load()

    def __len__(self) -> int:
        return sum(self._call("size", [()] * len(self._shards)))

    @classmethod
    def _load(cls, replay: ShardedReplay | None, folder: PathLike) -> ShardedReplay:
        index = _read_index(os.path.abspath(folder))
        count = len(index["files"])
        if replay is None:
            replay = cls(count, shards=count)
        if len(replay._shards) != count:
            raise ValueError(f"expected a save of {len(replay._shards)} shards in {folder}, found one of {count}")
        is_whole = False
        try:
            replay._call("check_load", [(os.path.join(os.path.abspath(folder), name),) for name in index["files"]])
            is_whole = True
        finally:
            replay._call("finish_load", [(is_whole,)] * count)
        replay._capacity = index["capacity"]
        replay._alpha = index["alpha"]
        replay._generator.bit_generator.state = index["generator"]
        return replay

    def _sample(self, read: Read, batch_size: int, beta: float, rng: Seed) -> Batch:
        count, beta = integer(batch_size, "batch_size", 1), number(beta, "beta", most=math.inf)
        generator = self._generator if rng is None else generator_from(rng)
        draw = ShardedDraw(self._call, self._odds, read, count, generator)
        batch = undone_on_error(generator, partial(draw.batch, beta))
        self._odds = draw.odds
        return batch

    def _call(self, method: str, arguments: Any) -> list[Any]:
        """Call each shard whose arguments are not None, all at once."""
        ray, results, failure = _ray(), [], None
        calls = [
            None if args is None else getattr(s, method).remote(*args)
            for s, args in zip(self._shards, arguments, strict=True)
        ]
        for index, call in enumerate(calls):
            try:
                results.append(None if call is None else ray.get(call))
            except ray.exceptions.RayTaskError as error:
                failure = failure or error.cause
            except ray.exceptions.ActorUnavailableError as error:
                raise RuntimeError(
                    f"shard {index} of {len(calls)} cannot be reached just now, and may or may not have taken the "
                    "call; try again"
                ) from error
            except ray.exceptions.RayActorError as error:
                raise RuntimeError(
                    f"shard {index} of {len(calls)} has died, with its steps; go on from ShardedReplay.load(folder)"
                ) from error
        if failure is not None:
            raise failure
        return results


def _ray() -> Any:
    ray = optional_module("ray")
    if not ray.is_initialized():
        raise RuntimeError("ShardedReplay needs a running Ray, and never starts it; call ray.init first")
    return ray


def _saved_files(folder: str) -> list[str]:
    """The shards' files that the index of a folder names; none if it has no index that can be read."""
    try:
        return list(_read_index(folder)["files"])
    except (OSError, ValueError):
        return []


def _read_index(folder: str) -> dict[str, Any]:
    index = load(os.path.join(folder, _INDEX))
    names = index.get("files") if isinstance(index, dict) else None
    if not names or not all(
        isinstance(name, str) and name.startswith("shard-") and os.sep not in name for name in names
    ):
        raise ValueError(f"expected a save of a ShardedReplay in {folder}, found another {_INDEX}")
    return index  # type: ignore[no-any-return]
