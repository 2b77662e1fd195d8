"""The recorders whose steps go onto a tape."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, overload

from lookback.commits import Write, assigning, locked, together
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import Array
from lookback.packed.episodes import Episodes
from lookback.recording.delivery import Drain
from lookback.recording.recorder import Recorder
from lookback.recording.recording import Recording


class TapeRecorder(Recorder):
    """A recorder of single-agent episodes, which a `Recording` keeps."""

    _recording: Recording

    @overload
    def drain(self, *, running: bool = True, packed: Literal[False] = False) -> list[SingleAgentEpisode]: ...
    @overload
    def drain(self, *, running: bool = True, packed: Literal[True]) -> Episodes: ...
    @overload
    def drain(self, *, running: bool = True, packed: bool) -> list[SingleAgentEpisode] | Episodes: ...
    def drain(self, *, running: bool = True, packed: bool = False) -> Any:
        """The episodes that ended since the last drain and, if `running`, chunks of the others; by env, then time.

        They come as a list or, with `packed`, as one `Episodes`, which is many times faster.
        """
        return self._drain(running, packed)

    def stats(self) -> dict[str, Array]:
        """The `return`, `length` and `env_index` of each episode that ended since the last call, up to a million."""
        return self._recording.stats()

    def _prepare_drain(self, running: bool, packed: bool) -> Drain:
        return self._recording.prepare_drain(running, packed)

    def _pause(self) -> bool:
        return super()._pause() and not len(self._recording.progress().waiting)

    def _left_out(self) -> list[Any]:
        self._recording.settle()  # What the replay buffer is owed goes to it from the original.
        return [self._recording.feed]

    def _branch_off(self, was_fed: bool) -> None:
        self._recording.branch_off(was_fed)

    def _described_spaces(self) -> dict[Any, Any]:
        return dict(self._recording.spaces)

    def _own_state(self) -> dict[str, Any]:
        return self._recording.state()

    def _prepare_own_state(self, state: Mapping[str, Any]) -> Write:
        recording = self._recording.restored(state)
        feed, write = recording.feed, assigning(self, _recording=recording)
        return write if feed is None else together([partial(locked, feed.lock, feed.claim), write])
