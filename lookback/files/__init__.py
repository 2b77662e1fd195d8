"""Checkpoints and datasets. Start at `checkpoints`, which saves by `encoder` and `archive`, and loads by `decoder`."""
