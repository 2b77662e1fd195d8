# SHIM
from lookback.episodes.multi_agent.agents import NAMED_ERRORS as NAMED_ERRORS
from lookback.episodes.multi_agent.agents import naming as naming
