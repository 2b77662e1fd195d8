# SHIM
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from lookback.episodes.multi_agent.episode import ByAgent as ByAgent
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.multi_agent.track import Track

tracks_of: Callable[[MultiAgentEpisode], dict[Any, Track]] = attrgetter("_tracks")
present_of: Callable[[MultiAgentEpisode], dict[Any, Track]] = attrgetter("_present")
