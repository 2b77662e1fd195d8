"""Wrappers that record envs.

Start at `single`. It and `vector` hand their steps to a `Recording`, which keeps them on a `Tape` until they are
drained, or feeds them to a replay buffer. `multi_agent` builds multi-agent episodes.
"""
