"""Recorders: wrappers that store what an env is given and what it returns."""
