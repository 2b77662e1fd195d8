"""Checkpoints. Start at `checkpoints`: values go through `encoding` into an `archive`, and back through `decoding`."""
