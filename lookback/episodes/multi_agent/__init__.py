"""Episodes of several agents: a `Track` per agent, on one clock of env steps. Start at `track`, then `episode`."""
