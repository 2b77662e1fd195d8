"""`Engine`: what the two collectors do alike. That is the way out for episodes, and the reading of a whole state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

from lookback.arguments import flag
from lookback.batches.source import Ids
from lookback.commits import Guard, Write, all_locked, finish_interrupted_writes, hand_over
from lookback.errors import EpisodeError
from lookback.files.packets import packet_of
from lookback.items.labels import own_value
from lookback.packed.episodes import Episodes
from lookback.recording.settings import NOT_RESET, Settings

E = TypeVar("E")
T = TypeVar("T")


class Drain(NamedTuple):
    """A drain that has yet to take effect, which it does when `rest` becomes the engine's `_undrained`."""

    episodes: Any
    rest: Any


class Engine(Generic[E]):
    """Takes steps in, and hands them out as episodes of type `E`: to a drain, a dataset or a replay buffer.

    `Collector` is the engine for single agents, and `AgentsCollector` that for several. Each recorder owns one.

    Attributes:
        _blocked: Why no step can be taken now, or None.
        _undrained: What has yet to be handed out.
        _is_refused: Whether the dataset did not take some episodes. They are tried again, and `drain` gives them.
    """

    _undrained: Any

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._guard = Guard(f"a {settings.owner}", is_shared=False)
        self._blocked: str | None = NOT_RESET
        self._is_refused = False

    @overload
    def drain(self, *, running: bool = True, packed: Literal[False] = False) -> list[E]: ...
    @overload
    def drain(self, *, running: bool = True, packed: Literal[True]) -> Episodes: ...
    @overload
    def drain(self, *, running: bool = True, packed: bool) -> list[E] | Episodes: ...
    def drain(self, *, running: bool = True, packed: bool = False) -> Any:
        """The episodes that ended since the last drain and, if `running`, chunks of the others; by env, then time.

        They come as a list or, with `packed`, as one `Episodes`, which is many times faster.
        """
        return self._guard.write(self._drain, running, packed)

    def label(self, *, envs: Ids | None = None, ended: bool | None = None, **labels: Any) -> None:
        """Give an episode labels, such as `task="pick"` or `success=True`. They go into its `custom_data`.

        With one env, it is the running episode or, until the next reset, the one that has just ended.

        Args:
            envs: Of several envs, those whose episodes are meant. By default, all. Each label then has a row for each,
                or is one number or string for all.
            ended: True means each env's last ended episode, and False its running or next one. It may be left out,
                and then counts as False, unless the last step has ended one of these envs.
        """
        self._check_takes_notes("label")
        if "env_index" in labels:
            raise ValueError("a label cannot be named 'env_index': that says which env an episode is from")
        self._guard.write(self._label, envs, None if ended is None else flag(ended, "ended"), labels)

    def discard(self, *, envs: Ids | None = None, ended: bool | None = None) -> None:
        """Forget an episode, such as a bad take. It is not drained, and not in `stats`. Name it as for `label`."""
        self._check_takes_notes("discard")
        self._guard.write(self._discard, envs, None if ended is None else flag(ended, "ended"))

    def close(self) -> None:
        """Add the running episodes to the dataset, if that is where episodes go."""
        if self._settings.dataset is not None:  # Else it writes nothing, so a signal handler may call it.
            self._guard.write(self._deliver, True)

    def _check_takes_notes(self, method: str) -> None:
        if self._settings.replays():
            raise ValueError(
                f"{method}: this {self._settings.owner} writes into a replay buffer, which keeps no labels and forgets "
                "no steps; drain the episodes, and add those that you want"
            )

    def _own_labels(self, labels: dict[str, Any]) -> dict[str, Any]:
        """A copy of one episode's labels. Refuse now what a dataset would refuse once the episode has ended."""
        own = {name: own_value(value) for name, value in labels.items()}
        if self._settings.dataset is not None:
            packet_of(own, "labels")
        return own

    def _check_one_env(self, envs: Any, ended: bool | None) -> None:
        if envs is not None or ended is not None:
            raise ValueError(
                "envs, ended: expected these only with several envs; with one, the episode is the running one or, "
                "until the next reset, the one that has just ended"
            )

    def _too_late(self, method: str, what: str) -> EpisodeError:
        gone = "drained" if self._settings.dataset is None else "added to the dataset"
        return EpisodeError(f"{method}: {what} has been {gone}, so it can no longer be changed here")

    def _drain(self, running: bool, packed: bool) -> Any:
        settings = self._settings
        if settings.replays():
            raise EpisodeError(
                f"this {settings.owner} writes into a replay buffer, so it has nothing to drain; see its episodes()"
            )
        if settings.dataset is not None and not self._is_refused:
            raise EpisodeError(f"this {settings.owner} adds its episodes to a dataset, so it has nothing to drain")
        drain = self._plan_drain(running, packed)
        return hand_over(drain.episodes, self, "_undrained", drain.rest)

    def _deliver(self, running: bool = False) -> None:
        """Add the episodes that have ended to the dataset, if there is one. They are drained once they are on disk."""
        dataset = self._settings.dataset
        if dataset is None:
            return
        self._is_refused = True
        drain = self._plan_drain(running, True)

        def write() -> None:
            self._undrained, self._is_refused = drain.rest, False

        if len(drain.episodes):
            dataset._add(drain.episodes, write)
        else:
            write()

    def _read_whole(self, read: Callable[[bool], T]) -> T:
        """Call `read` while neither this engine nor its replay buffers can change.

        It is told whether a call may be in progress, which it is if a signal handler has interrupted one. A handler
        that has interrupted a replay buffer must not wait for this engine, as another thread may be waiting the other
        way round.
        """
        guards = [replay._guard for replay, _ in self._settings.replays()]
        locks = [guard.lock for guard in guards]
        if any(guard.is_in_use() for guard in (self._guard, *guards)):
            finish_interrupted_writes()
            return all_locked(locks, partial(read, True))
        return self._guard.read(lambda: all_locked(locks, partial(read, False)))

    # What a subclass supplies.

    def _plan_drain(self, running: bool, packed: bool) -> Drain:
        raise NotImplementedError

    def _label(self, envs: Any, ended: bool | None, labels: dict[str, Any]) -> None:
        raise NotImplementedError

    def _discard(self, envs: Any, ended: bool | None) -> None:
        raise NotImplementedError

    def _described_spaces(self) -> dict[Any, Any]:
        """The spaces that a saved recording must have been made with, by name."""
        raise NotImplementedError

    def _state(self) -> dict[str, Any]:
        """Plain data, which may share the engine's memory. It changes nothing, so a signal handler may call it."""
        raise NotImplementedError

    def _plan_restore(self, state: Mapping[str, Any]) -> Write:
        """The write that sets such a state, whose memory it keeps."""
        raise NotImplementedError

    def _branch_off(self, was_fed: bool) -> None:
        """Give a fork's running episodes new ids. If it `was_fed` into a replay buffer, its steps count as drained."""
        raise NotImplementedError

    def _left_out_of_forks(self) -> list[Any]:
        """What a fork has None in place of."""
        return []

    def _is_ready(self) -> bool:
        """Whether the next call would be a step of every env."""
        return not self._blocked
