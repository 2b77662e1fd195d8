# SHIM
from lookback.replay.buffer import ReplayBuffer, ring_of
from lookback.replay.view import ring_view


def html_of(replay: ReplayBuffer) -> str:
    return ring_view(ring_of(replay)).html(repr(replay))
