"""Episodes: a buffer per field, kept in step.

`SingleAgentEpisode` is built up in `lifecycle`, `access`, `appending` and `single`, each a subclass of the one before.
Start at `single`.
"""
