"""Episodes, recording, replay and checkpoints for reinforcement learning."""

__version__ = "0.1.0"
from lookback.buffer import InfiniteLookbackBuffer
