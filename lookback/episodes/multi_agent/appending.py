# SHIM
from collections.abc import Callable

from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.multi_agent.episode import MultiAgentEpisode

is_done = MultiAgentEpisode._is_agent_done
rename = MultiAgentEpisode._rename


def prepare_env_step(episode: MultiAgentEpisode, step: EnvStep, now: int) -> Callable[[], None]:
    return episode._stage_env_step(step, now).write
