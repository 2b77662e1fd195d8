"""What the recorders of a single env and of a team share: a tape with no env axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.batches.source import Pad
from lookback.episodes.fields import NO_INFO, own_info
from lookback.recording.progress import NO_ENVS
from lookback.recording.settings import ENDED
from lookback.recording.tape_recorder import TapeRecorder
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.fields import FieldStores

_THE_ENV = np.ones(1, bool)  # As a mask.


class OneAgentRecorder(TapeRecorder):
    @property
    def t(self) -> int:
        """The steps so far in the running episode: 0 on a first observation."""
        return int(self._recording.progress().t[0])

    def window(self, k: int, field: str = "obs", *, pad: Pad = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, padded before the episode's start.

        `pad` is "zeros", or "repeat" for the episode's first value.
        """
        return self._recording.window(k, field, pad, one_hot_discrete)

    def _begin_with(self, observation: Any, info: Any) -> None:
        self._recording.restart(_THE_ENV, observation, self._own(info), NO_ENVS)
        self._deliver()
        self._blocked = None

    def _add_step(self, staged: FieldStores, info: Any, is_last: Any) -> None:
        self._recording.add_step(staged, self._own(info))
        if is_last:
            self._deliver()
        self._blocked = ENDED if is_last else None

    def _own(self, info: Any) -> VectorInfo | None:
        own = own_info(info) if self._settings.infos else NO_INFO
        return None if own is NO_INFO else VectorInfo([own], 1)
