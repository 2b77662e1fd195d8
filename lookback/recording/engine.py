"""`Engine`: what the two collectors do alike. That is the way out for episodes, and the reading of a whole state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, overload

from lookback.arguments import flag
from lookback.batches.source import Ids
from lookback.commits import Guard, Write, all_locked, commit, finish_interrupted_writes, hand_over, nothing
from lookback.errors import EpisodeError
from lookback.files.packets import packet_of
from lookback.items.labels import own_value
from lookback.packed.episodes import Episodes
from lookback.recording.settings import NOT_RESET, Settings
from lookback.signals import is_interrupt

if TYPE_CHECKING:
    from lookback.files.dataset.takes import Mark, TakeWriter
    from lookback.recording.delivery import Delivery

E = TypeVar("E")
T = TypeVar("T")


class Drain(NamedTuple):
    """A drain that has yet to take effect, which it does when `rest` becomes the engine's `_undrained`.

    Attributes:
        first_calls: For each chunk, its env and the number of the call with its first observation, if those are known.
    """

    episodes: Any
    rest: Any
    first_calls: Callable[[], Iterable[tuple[int, int]]] = tuple


class Shipment(NamedTuple):
    """Steps that have yet to be written to a dataset.

    Attributes:
        work: Writes them; None if there is nothing to write.
        rest: What is undrained afterwards.
        afterwards: Whatever else the engine does once they are on the disk.
    """

    work: Callable[[TakeWriter], None] | None
    rest: Any
    afterwards: Write = nothing


class Engine(Generic[E]):
    """Takes steps in, and hands them out as episodes of type `E`: to a drain, a dataset or a replay buffer.

    `Collector` is the engine for single agents, and `AgentsCollector` that for several. Each recorder owns one.

    Attributes:
        _blocked: Why no step can be taken now, or None.
        _undrained: What has yet to be handed out.
        _delivery: Its way into a dataset, if that is where episodes go.
        _is_refused: Whether the dataset did not take some episodes. They are tried again, and `drain` gives them.
    """

    _undrained: Any
    _delivery: Delivery | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._guard = Guard(f"a {settings.owner}", is_shared=False)
        self._blocked: str | None = NOT_RESET
        self._is_refused = False

    def __del__(self) -> None:
        if self._delivery is not None:
            self._delivery.close_if_dropped(self)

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
        if self._delivery is not None:  # So the labels are stored, even if no step follows.
            self._delivery.attach()
        self._guard.write(self._label, envs, None if ended is None else flag(ended, "ended"), labels)

    def discard(self, *, envs: Ids | None = None, ended: bool | None = None) -> None:
        """Forget an episode, such as a bad take. It is not drained, and not in `stats`. Name it as for `label`.

        If it has ended in a dataset, it is then in that dataset's `removed`.
        """
        self._check_takes_notes("discard")
        self._guard.write(self._discard, envs, None if ended is None else flag(ended, "ended"))

    def close(self) -> None:
        """If episodes go to a dataset, store the rest of the running ones, and let readers see them."""
        if self._delivery is not None:  # Else it writes nothing, so a signal handler may call it.
            self._guard.write(self._close, self._delivery)

    def _attach(self, num_envs: int = 1) -> None:
        """Begin to write to the dataset, if there is one. Whoever has made this engine calls it, once."""
        if self._settings.dataset is not None:
            from lookback.recording.delivery import Delivery  # Not before, for SQLite is slow to import.

            self._delivery = Delivery(self._settings.dataset, self, num_envs)
            self._delivery.attach()

    def _close(self, delivery: Delivery) -> None:
        if delivery.is_attached:
            self._ship(delivery, running=True, is_closing=True)
            delivery.detach()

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
        gone = "drained" if self._settings.dataset is None else "drained, or was stored before the recording was set"
        return EpisodeError(f"{method}: {what} has been {gone}, so it can no longer be changed here")

    def _stored_ends(self, method: str, envs: Sequence[int]) -> list[int]:
        """Of envs whose last ended episodes have left this engine, those whose episode there is to change."""
        known = {} if self._delivery is None else self._delivery.mark.last_ended
        for env in (env for env in envs if env not in known):
            what = f"the last ended episode of env {env}, if there is one," if self._has_envs() else "the episode"
            raise self._too_late(method, what)
        discarded = () if self._delivery is None or method == "label" else self._delivery.mark.discarded
        return [env for env in envs if known[env] and env not in discarded]

    def _label_stored(self, labels: Mapping[int, dict[str, Any]], afterwards: Write) -> None:
        """Label the last ended episodes of some envs, which have left this engine, and make a write."""
        envs = self._stored_ends("label", list(labels))

        def work(writer: TakeWriter) -> None:
            for env in envs:
                writer.label_ended(env, labels[env])

        commit(afterwards) if self._delivery is None or not envs else self._delivery.write(work, afterwards)

    def _discard_stored(self, ended: Sequence[int], begun: Sequence[int], afterwards: Write) -> None:
        """Discard what has left this engine, and make a write.

        Args:
            ended: The envs whose last ended episode is kept in the dataset.
            begun: Those whose episode has left only in part.
        """

        def refuse(env: int) -> EpisodeError:
            return self._too_late(
                "discard", f"some of that episode of env {env}" if self._has_envs() else "some of the episode"
            )

        def work(writer: TakeWriter) -> None:
            if begun:
                writer.go_on()
                for env in set(begun) - writer.drop_of_envs(set(begun)):
                    raise refuse(env)
            for env in ended:
                writer.remove_ended(env)

        if not (ended or begun):
            return commit(afterwards)
        if self._delivery is None:
            raise refuse(begun[0])
        self._delivery.attach()
        self._delivery.write(work, afterwards)

    def _drain(self, running: bool, packed: bool) -> Any:
        settings = self._settings
        if settings.replays():
            raise EpisodeError(
                f"this {settings.owner} writes into a replay buffer, so it has nothing to drain; see its episodes()"
            )
        if settings.dataset is not None and not self._is_refused:
            raise EpisodeError(f"this {settings.owner} adds its episodes to a dataset, so it has nothing to drain")
        drain = self._plan_drain(running, packed)
        if self._delivery is not None:
            self._delivery.forget_ended()
        return hand_over(drain.episodes, self, "_undrained", drain.rest)

    def _deliver(self) -> None:
        """If there is a dataset, store the episodes that have ended there, and the running ones too if that is due."""
        delivery = self._delivery
        if delivery is not None:
            delivery.attach()
            self._ship(delivery, delivery.is_due, is_closing=False)
            self._work_ahead(delivery)

    def _ship(self, delivery: Delivery, running: bool, is_closing: bool) -> None:
        """Write steps to the dataset. They count as drained once they are on the disk."""
        self._is_refused = True
        shipment = self._plan_shipment(delivery, running, is_closing)

        def write() -> None:
            self._undrained, self._is_refused = shipment.rest, False
            shipment.afterwards()
            if running:
                delivery.start_block()

        try:
            commit(write) if shipment.work is None else delivery.write(shipment.work, write)
        except ValueError as error:
            if type(error) is not ValueError or is_interrupt(error):
                raise
            raise ValueError(
                f"{error}. The {self._settings.owner} keeps these steps until drain() takes them"
            ) from None

    def _mark_to_resume(self, state: Mapping[str, Any], rollback: Any, is_restored: bool) -> Mark | None:
        """Where `set_recording` is to roll the dataset back to, if anywhere. It changes nothing."""
        rollback = None if rollback is None else flag(rollback, "rollback")
        if self._delivery is not None:
            return self._delivery.mark_to_resume(state.get("dataset"), rollback, is_restored)
        if rollback:
            raise ValueError(f"rollback=True: expected a {self._settings.owner} that writes into a dataset")
        return None

    def _resume(self, mark: Mark | None, write: Write) -> None:
        """Make the write that sets a saved recording, together with the rollback of the dataset."""
        if self._delivery is None:
            return commit(write)
        self._close(self._delivery)
        self._delivery.resume(mark, write)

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
        delivery = self._delivery
        if delivery is not None and delivery.can_write_now and not self._is_refused:
            self._guard.write(self._ship, delivery, True, False)  # So a rollback goes to just this step.
        return self._guard.read(lambda: all_locked(locks, partial(read, False)))

    # What a subclass supplies.

    def _plan_drain(self, running: bool, packed: bool) -> Drain:
        raise NotImplementedError

    def _plan_shipment(self, delivery: Delivery, running: bool, is_closing: bool) -> Shipment:
        """The episodes that have ended and, if `running`, the others' new steps. Closing shows those too."""
        raise NotImplementedError

    def _work_ahead(self, delivery: Delivery) -> None:
        """Do now what would else fall to the step that stores the running episodes."""

    def _has_envs(self) -> bool:
        """Whether users name its envs by index."""
        return False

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

    def _branch_off(self, had_replay: bool) -> None:
        """Give a fork's running episodes new ids. If the original `had_replay`, its steps count as drained."""
        raise NotImplementedError

    def _left_out_of_forks(self) -> list[Any]:
        """What a fork has None in place of."""
        return []

    def _is_ready(self) -> bool:
        """Whether the next call would be a step of every env."""
        return not self._blocked
