"""`Delivery`: how an engine's steps reach a dataset while they are recorded, and at its end, however that comes."""

from __future__ import annotations

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.util import Finalize
from sqlite3 import Connection
from typing import Any, Protocol

from lookback.arguments import warn
from lookback.commits import Guard, Write, commit, nothing
from lookback.episodes.episode import new_id
from lookback.files.dataset import index
from lookback.files.dataset.addition import Encoders
from lookback.files.dataset.change import Change
from lookback.files.dataset.connections import reading
from lookback.files.dataset.dataset import Dataset
from lookback.files.dataset.index import Identity
from lookback.files.dataset.locks import lock_of
from lookback.files.dataset.presence import RECORDER, Presence
from lookback.files.dataset.snapshots import snapshot_of_takes
from lookback.files.dataset.takes import Mark, TakeWriter, changes_since, live_recorder_error
from lookback.files.kinds import warn_of_skipped
from lookback.items.layout import Layout
from lookback.items.structure import Path
from lookback.items.values import Array
from lookback.packed.contents import Contents
from lookback.storage.video import FRAMES_PER_KEY, Encoder, is_image
from lookback.text import counted, printable

# Running episodes are stored after so many seconds, or once they have filled a block.
_SECONDS = 2.0
_BLOCK_BYTES = 1 << 23
_LEAST_BYTES_OF_PIECE = 1 << 18  # Each env's part of a block has rows in the index, and a last observation of its own.
_LEAST_STEPS_OF_PIECE = 8
_LEAST_BYTES_OF_STEP = 2000  # What a small step counts for, since its info takes time to encode.
_MOST_ENCODERS = 16
_PATIENCE_AT_EXIT = 5.0  # Seconds to wait for another thread that is in the middle of a step.


class _Closable(Protocol):
    _guard: Guard

    def close(self) -> None: ...


class Delivery:
    """One engine's way into a dataset. It holds no steps: those stay with the engine until they are on the disk.

    Attributes:
        mark: Where the engine has the dataset.
        cameras: The leaves of its observations that become video, as of `watch`.
    """

    def __init__(self, dataset: Dataset, engine: _Closable, num_envs: int) -> None:
        self.dataset = dataset
        self.mark = Mark.first(new_id(), self._identity())
        self.cameras: list[Path] = []
        self._engine, self._engine_id = weakref.ref(engine), id(engine)
        self._num_envs = num_envs
        self._presence = Presence(dataset._folder, RECORDER, self.mark.recorder)
        self._at_exit: Finalize | None = None
        self._fields = dataset._opened().fields
        self._watched: tuple[Any, Any] = (None, None)
        self._encoders: dict[tuple[int, Path], tuple[int, Encoder]] = {}  # By env and camera, with their first call.
        self._has_warned = False
        self._lock = lock_of(dataset._folder)
        self._mapped: dict[Any, Array] = {}  # The files of the last write stay mapped, for the next one to use.
        self.start_block()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of an engine writes to no dataset.

    # Being attached, and ending.

    @property
    def is_attached(self) -> bool:
        """It is not once it is closed, nor in a forked process before that has taken a step."""
        return self._presence.is_held

    @property
    def can_write_now(self) -> bool:
        return self.is_attached and self.dataset._snapshot is not None and not self._lock.is_held_here()

    def attach(self) -> None:
        """Show others that this recorder is alive, and see to it that it is closed in the end."""
        if self.is_attached:
            return
        self.dataset._check_writable()
        self._register()
        if not self._claim(self.mark.recorder):  # This is a forked process, and the name is its parent's.
            self.mark = Mark.first(new_id(), self.mark.identity)
            self._claim(self.mark.recorder)

    def detach(self) -> None:
        self._encoders, self._mapped = {}, {}
        self._presence.release()

    def close_if_dropped(self, engine: _Closable) -> None:
        """Close an engine that is being collected, unless it is only a passing copy of the real one."""
        if id(engine) != self._engine_id or not self.is_attached:
            return
        if self._lock.is_held_here():  # The garbage collector has interrupted a use of this very dataset.
            threading.Thread(target=_close_unasked, args=(engine,)).start()
        else:
            _close_unasked(engine)

    def _register(self) -> None:
        engine: Any = self._engine()
        self.dataset._recorders[engine] = None
        if self._at_exit is not None:
            self._at_exit.cancel()
        # Unlike `atexit`, this also runs when a process of `multiprocessing` ends.
        self._at_exit = Finalize(engine, _close_at_exit, (self._engine,), exitpriority=0)

    def _claim(self, name: str) -> bool:
        if name != self._presence.name:
            self._presence.release()
            self._presence = Presence(self.dataset._folder, RECORDER, name)
        return self._lock.call(self._presence.claim, writes=True)

    def _identity(self) -> Identity:
        return self.dataset._known()  # type: ignore[return-value]

    # When to write.

    def start_block(self) -> None:
        """Note that no steps are waiting."""
        self._since, self._steps, self._bytes = time.monotonic(), 0, 0

    def hurry(self) -> None:
        self._since -= _SECONDS

    def note_steps(self, steps: int, nbytes: int) -> None:
        self.attach()
        self._steps += steps
        self._bytes += max(nbytes, steps * _LEAST_BYTES_OF_STEP)

    @property
    def is_due(self) -> bool:
        """Whether the steps of running episodes should be stored now."""
        envs, least = self._num_envs, 4 * FRAMES_PER_KEY if self.cameras else _LEAST_STEPS_OF_PIECE
        if self._steps >= least * envs and self._bytes >= max(_BLOCK_BYTES, envs * _LEAST_BYTES_OF_PIECE):
            return True
        return self._steps > 0 and time.monotonic() - self._since >= _SECONDS

    # Writing.

    def write(self, work: Callable[[TakeWriter], None], afterwards: Write = nothing) -> None:
        """Make one change to the dataset, with a write that is made if, and only if, that takes effect."""
        skipped: list[str] = []
        marks: list[Mark] = []

        def in_change(change: Change) -> None:
            work(writer := TakeWriter(change, self.mark, self.dataset._options, skipped))
            marks.append(writer.mark(self.mark.identity))

        def plan(change: Change, identity: Identity) -> Write:
            def write() -> None:
                self.mark, self._fields = marks[-1]._replace(identity=identity), change.fields
                self._mapped = change.files.last_mapped
                afterwards()

            return write

        self.dataset._change(in_change, plan)
        if skipped and not self._has_warned:
            self._has_warned = True
            warn_of_skipped(skipped)

    def takes(self) -> Contents:
        """What the dataset has of the running episodes."""
        mark = self.mark
        return snapshot_of_takes(self.dataset._folder, mark.identity, mark.recorder, mark.shown).contents

    def forget_ended(self) -> None:
        self.mark = self.mark._replace(last_ended={}, discarded=[])

    def would_refuse(self, extras: list[Any]) -> bool:
        """Whether the dataset has other extras. The engine then writes at once, and not after a whole demonstration."""
        return bool(self._fields.by_key) and set(extras) != set(self._fields.extras)

    # Encoding each frame as it comes, so that no step has a whole block's frames to encode.

    def watch(self, obs: Layout) -> None:
        """Work out the `cameras` for observations in this layout. It refuses a `video=` that does not fit them."""
        if self._watched != (obs, self._fields):
            asked = self._fields.cameras if self._fields.by_key else self.dataset._options.cameras(obs)
            self.cameras = [
                path for path, leaf in zip(obs.paths, obs.leaves, strict=True) if path in asked and is_image(leaf)
            ]
            self._watched = obs, self._fields

    @property
    def encodes_ahead(self) -> bool:
        return 0 < len(self.cameras) * self._num_envs <= _MOST_ENCODERS

    def encode_ahead(self, env: int, calls: range, path: Path, frame_of: Callable[[int], Array]) -> None:
        """See to it that one camera's frames of these calls are encoded. They start the env's next chunk."""
        first, encoder = self._encoders.pop((env, path), (0, None))  # So one that is interrupted is never used again.
        if encoder is None or (encoder.count and first != calls.start):
            encoder = Encoder(frame_of(calls.start).shape, self.dataset._options.crf_beside(self._fields.settings.crf))
        for call in calls[encoder.count :]:
            encoder.add(frame_of(call))
        self._encoders[env, path] = calls.start, encoder

    def lend_encoders(self, chunks: Iterable[tuple[int, int]]) -> tuple[Encoders, Write]:
        """The encoders that have begun the chunks with these envs and first calls, and a write that takes them back."""
        lent, by_env = {}, {}
        for at, (env, call) in enumerate(chunks if self._encoders else ()):
            for path in self.cameras:
                first, encoder = self._encoders.get((env, path), (0, None))
                if encoder is not None and first == call:
                    lent[at, path], by_env[env, path] = encoder, self._encoders.pop((env, path))

        def take_back() -> None:
            self._encoders.update({key: own for key, own in by_env.items() if not own[1].count})

        return lent, take_back

    # Resuming.

    def mark_to_resume(self, state: Mapping[str, Any] | None, rollback: bool | None, is_restored: bool) -> Mark | None:
        """The mark that `set_recording` is to roll the dataset back to, or None. It changes nothing."""
        self.dataset._check_writable()
        if not (is_restored if rollback is None else rollback):
            return None
        mark = None if state is None else Mark.restored(state)
        if mark is None or mark.identity.name != self._identity().name:
            # A copy may hold the steps since the save, and a new folder lacks the start of the running episodes.
            if rollback or (mark is not None and (self._identity().entries or mark.identity.entries)):
                why = "is of release 0.2" if mark is None else "was made with another dataset"
                raise ValueError(
                    f"this recording {why}, so it does not say which episodes here to take back; "
                    "pass rollback=False to go on with the dataset as it is"
                )
            return None
        if not self._is_taken(mark):
            return mark
        gc.collect()  # A recorder that was dropped counts as alive until it has been collected.
        if not self._is_taken(mark):
            return mark
        if mark.has_takes or mark.shown or reading(self.dataset._folder, lambda own: self._changes(own, mark)):
            raise live_recorder_error()
        return None

    def resume(self, mark: Mark | None, afterwards: Write) -> None:
        """Go on from a saved recording, and make its write. This recorder's own takes must have been shown."""
        self._encoders = {}
        self.start_block()
        if mark is None:
            fresh = Mark.first(self.mark.recorder, self.mark.identity)
            commit(lambda: setattr(self, "mark", fresh), afterwards)
            return self.attach()
        if not self._claim(mark.recorder):
            raise live_recorder_error()
        self.mark = Mark.first(mark.recorder, mark.identity)
        self._register()
        lost: list[int] = []

        def work(writer: TakeWriter) -> None:
            lost[:] = writer.roll_back(mark)

        self.write(work, afterwards)
        if lost:
            warn(
                f"resuming took {counted(sum(lost), 'step')} of {counted(len(lost), 'episode')} out of the dataset, as "
                "the run will repeat them; they are in its `removed`"
            )

    def _is_taken(self, mark: Mark) -> bool:
        """Whether another recorder is writing under a mark's name. It refuses a dataset that is older than the mark."""
        folder = self.dataset._folder

        def read(connection: Connection) -> bool:
            if not index.has_version(
                connection, index.checked_summary(connection, folder, self._identity()), mark.identity
            ):
                raise ValueError(
                    printable(
                        f"expected {folder} to hold all that was recorded before the save, found an older copy or "
                    )
                    + "one that has grown apart; pass rollback=False to go on with it as it is"
                )
            is_own = self.is_attached and self._presence.name == mark.recorder
            return not is_own and Presence(folder, RECORDER, mark.recorder).is_alive()

        return reading(folder, read)

    def _changes(self, connection: Connection, mark: Mark) -> bool:
        index.checked_summary(connection, self.dataset._folder, None)
        return bool(changes_since(connection, mark))


def _close_at_exit(reference: weakref.ref[_Closable]) -> None:
    engine = reference()
    if engine is not None and engine._guard.lock.acquire(timeout=_PATIENCE_AT_EXIT):
        engine._guard.lock.release()
        _close_unasked(engine)


def _close_unasked(engine: _Closable) -> None:
    """There is no caller to raise an error to, so it is logged. If the folder has been deleted, nothing is lost."""
    try:
        engine.close()
    except FileNotFoundError:
        pass
    except Exception as error:
        logging.getLogger("lookback").error(printable(f"a recorder's last steps could not be stored: {error!r}"))
