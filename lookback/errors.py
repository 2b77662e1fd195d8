"""The errors that lookback raises beside the built-in ones."""

__all__ = ["CorruptFileError", "EpisodeError", "ForkError"]


class EpisodeError(ValueError, AssertionError):
    """A call does not fit the state of an episode, such as a step after its end.

    It is an `AssertionError` too, because code written for RLlib catches that.
    """


class ForkError(RuntimeError):
    """An env cannot be copied exactly."""


class CorruptFileError(ValueError):
    """A file is damaged, cut off, or was not written by `lookback.save`."""
