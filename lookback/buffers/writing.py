# SHIM
from lookback.buffers.store import FieldSpec
from lookback.buffers.store import appended as appended
from lookback.buffers.store import extended as extended

Traits = FieldSpec
