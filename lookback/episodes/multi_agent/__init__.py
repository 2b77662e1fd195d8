"""Episodes of several agents: a `Track` per agent, on one clock of env steps.

`MultiAgentEpisode` is built up in `access`, `appending` and `episode`, each a subclass of the one before. Start at
`track`.
"""
