"""Episodes, recording, replay and checkpoints for reinforcement learning."""

__version__ = "0.1.0"
from lookback.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.batching import sequences, transitions
from lookback.returns import add_advantages, gae
from lookback.replay.buffer import ReplayBuffer
from lookback.forking.checking import check_fork
from lookback.forking.copies import fork, register_fork
from lookback.recording.record import record
from lookback.files.checkpoints import load, save, verify
