# SHIM
from lookback.episodes.episode import ID_BYTES as ID_BYTES
from lookback.episodes.episode import Episode
from lookback.episodes.episode import new_id as new_id


def set_clock(episode: Episode, start_time: float, last_step_time: float | None) -> None:
    episode._start_time = start_time
    episode._last_step_time = last_step_time


def clock_of(episode: Episode) -> tuple[float, float | None]:
    return episode._start_time, episode._last_step_time
