"""Exact copies of envs. Start at `copies`; `history` forks what cannot be copied."""
