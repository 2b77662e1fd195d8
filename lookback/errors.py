"""The errors that lookback raises beside the built-in ones."""

from lookback.text import printable as _printable

__all__ = ["CorruptFileError", "EpisodeError", "ForkError"]


class EpisodeError(ValueError, AssertionError):
    """A call does not fit the state of an episode, such as a step after its end.

    It is an `AssertionError` too, because code written for RLlib catches that.
    """

    def __str__(self) -> str:
        return _printable(super().__str__())  # It quotes ids, which are the user's.


class ForkError(RuntimeError):
    """An env cannot be copied exactly."""


class CorruptFileError(ValueError):
    """A file is damaged, cut off, or was not written by `lookback.save`."""

    def __str__(self) -> str:
        return _printable(super().__str__())  # It quotes paths, and what the file says.
