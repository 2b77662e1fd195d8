"""The modules that pickles of earlier releases name, under the names that they had then."""

import sys

from lookback.buffers import buffer
from lookback.episodes.multi_agent import episode

sys.modules["lookback.buffer"] = buffer
sys.modules["lookback.episodes.multi"] = episode
