"""The way from a recorder into a dataset: a drain whose episodes count as handed out once they are on the disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from lookback.commits import assigning, together

if TYPE_CHECKING:
    from lookback.files.dataset.dataset import Dataset


class Drain(NamedTuple):
    """A drain that has yet to take effect, which it does when this attribute of its owner is set to `rest`."""

    episodes: Any
    owner: object
    attribute: str
    rest: Any


class Delivery:
    """Episodes that the dataset does not take stay with the recorder.

    Attributes:
        has_failed: Whether there are such. The next delivery tries them again, and `drain` gives them.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.has_failed = False
        self.check()

    def check(self) -> None:
        """Refuse to go on if the dataset is closed, or a reader."""
        from lookback.files.dataset.dataset import check_writable

        check_writable(self._dataset)

    def deliver(self, prepare: Callable[[], Drain]) -> None:
        from lookback.files.dataset.dataset import add_to

        self.has_failed = True
        drain = prepare()
        taken = together([assigning(drain.owner, **{drain.attribute: drain.rest}), assigning(self, has_failed=False)])
        if len(drain.episodes):
            add_to(self._dataset, drain.episodes, taken)
        else:
            taken()
