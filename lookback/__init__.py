"""Episodes, recording, replay, datasets and checkpoints for reinforcement learning.

The public names are those in `__all__` here, in `lookback.errors` and in the modules of `lookback.interop`. Every other
module is internal.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

from lookback import errors as errors
from lookback import moved as _moved  # noqa: F401
from lookback.batches.advantages import gae
from lookback.batches.hindsight import Hindsight
from lookback.batches.minibatches import minibatches
from lookback.batches.padding import pad_ragged
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.files.checkpoints import load, save, verify
from lookback.packed.advantages import add_advantages
from lookback.packed.episodes import Episodes
from lookback.packed.reads import sequences, transitions, unroll
from lookback.packed.tokens import tokens
from lookback.replay.buffer import ReplayBuffer

if _TYPE_CHECKING:
    from lookback.files.dataset.dataset import Dataset
    from lookback.forking.check import check_fork
    from lookback.forking.copies import fork
    from lookback.forking.registry import register_fork
    from lookback.plots import plot
    from lookback.recording.collector import Collector
    from lookback.recording.multi_agent.recorders import AECRecorder as AECRecorder
    from lookback.recording.multi_agent.recorders import ParallelRecorder as ParallelRecorder
    from lookback.recording.record import record
    from lookback.recording.single import EnvRecorder
    from lookback.recording.vector.recorder import VectorRecorder
    from lookback.sources.convert import convert
    from lookback.sources.source import read

__version__ = "0.3.0"

# AECRecorder and ParallelRecorder are public too. They need PettingZoo, which `import *` must not.
__all__ = [
    "Collector",
    "Dataset",
    "EnvRecorder",
    "Episodes",
    "Hindsight",
    "InfiniteLookbackBuffer",
    "MultiAgentEpisode",
    "ReplayBuffer",
    "SingleAgentEpisode",
    "VectorRecorder",
    "__version__",
    "add_advantages",
    "check_fork",
    "convert",
    "fork",
    "gae",
    "load",
    "minibatches",
    "pad_ragged",
    "plot",
    "read",
    "record",
    "register_fork",
    "save",
    "sequences",
    "tokens",
    "transitions",
    "unroll",
    "verify",
]

# These are imported on first use, as a worker that only reads batches needs none of them. Not so `save`,
# whose first use may come when nothing can be imported any more.
_LATER = {
    "Dataset": "files.dataset.dataset",
    "fork": "forking.copies",
    "register_fork": "forking.registry",
    "check_fork": "forking.check",
    "Collector": "recording.collector",
    "record": "recording.record",
    "EnvRecorder": "recording.single",
    "VectorRecorder": "recording.vector.recorder",
    **dict.fromkeys(("AECRecorder", "ParallelRecorder"), "recording.multi_agent.recorders"),
    "plot": "plots",
    "convert": "sources.convert",
    "read": "sources.source",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'lookback' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_import_module(f"lookback.{_LATER[name]}"), name))

    def __dir__() -> list[str]:
        for_agents = ["AECRecorder", "ParallelRecorder"] if _find_spec("pettingzoo") else []
        return sorted([*__all__, *for_agents, "errors"])
