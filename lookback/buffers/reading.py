# SHIM
from lookback.buffers.store import one_hot_leaves as one_hot_leaves
