"""Taking steps in, from a user's own loop or from a wrapped env.

Start at `collector`. A `Collector` keeps its steps in a `Rollout`, from which they are drained, or written into a
replay buffer or a dataset. Each recorder calls an env, and hands the results to a collector: see `single`, `vector`
and `multi_agent`.
"""
