"""Exact copies of envs."""
