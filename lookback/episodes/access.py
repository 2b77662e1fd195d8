# SHIM
from lookback.episodes.single import SingleAgentEpisode

buffer_at = SingleAgentEpisode._buffer_at
buffers_of = SingleAgentEpisode._buffers
