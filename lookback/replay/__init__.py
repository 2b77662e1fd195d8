"""The replay buffer: a ring of linked steps, the ways into it, and draws from it. Start at `ring`."""
