"""One value as bytes, with no pickle: the columns of a checkpoint without its ZIP. Datasets store such packets."""

from __future__ import annotations

import io
import json
import math
from typing import Any

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.archive import OpenMember, checked_member
from lookback.files.decoder import Decoder
from lookback.files.encoder import Encoder, encoded
from lookback.files.kinds import plain, plain_part
from lookback.signals import raise_if_from_handler


def packet_of(value: Any, name: str) -> bytes:
    """Encode a value as bytes. `name` is what an error calls the value."""
    if type(value) in (str, bool):
        return json.dumps(value).encode()
    return _packet(encoded(value, lambda own: plain(own, False, name, "use plain data in its place")))


def packet_of_plain_part(value: Any, name: str, skipped: list[str]) -> bytes:
    """Encode a value less what has no plain form. The place of each such thing is added to `skipped`."""
    return _packet(encoded(value, lambda own: plain_part(own, name, skipped)))


def _packet(encoder: Encoder) -> bytes:
    members = encoder.members()
    manifest = {"members": [member.described() for member in members], "columns": encoder.columns}
    data = [np.asarray(part).tobytes() for member in members for part in member.parts]
    return b"".join([json.dumps(manifest, separators=(",", ":")).encode(), b"\n", *data])


def value_of(packet: bytes) -> Any:
    """Decode what `packet_of` gave."""
    try:
        return Decoder(_Reader(packet)).column(1)[0] if packet.startswith(b"{") else json.loads(packet)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise_if_from_handler(error)
        raise CorruptFileError(f"a stored value is damaged ({str(error)[:200]})") from error


class _Reader:
    """The manifest and the members of one packet, for a decoder to read."""

    def __init__(self, packet: bytes) -> None:
        head, _, data = packet.partition(b"\n")
        self.manifest = json.loads(head)
        self._unread = {}
        start = 0
        for name, code, sizes in self.manifest["members"]:
            dtype, shape = checked_member(name, code, sizes)
            stop = start + dtype.itemsize * math.prod(shape)
            self._unread[name] = OpenMember(io.BytesIO(data[start:stop]), dtype, math.prod(shape), None)
            start = stop
        if start != len(data):
            raise ValueError(f"expected {start} bytes of arrays, found {len(data)}")

    def open(self, name: str) -> OpenMember:
        return self._unread.pop(name)
