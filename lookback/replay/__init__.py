"""Replay: one ring of linked steps, and several ways to read it."""
