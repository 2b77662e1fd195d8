"""Exact copies of envs. `copies` copies one in memory. `history` brings a new one to the same state."""
