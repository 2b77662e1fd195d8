"""A regular package, so that one of the same name in an environment cannot take its place."""
