"""`Episodes`: many episodes in memory, with an array per leaf."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import AnyEpisodes
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space, check_space
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents, concatenated, contents_of
from lookback.packed.flat.arguments import Arguments, Last, Names
from lookback.packed.state import restored_contents, state_of_contents
from lookback.packed.steps import PackedSteps
from lookback.packed.trims import Bounds
from lookback.states import Stateful
from lookback.storage.store import Store


class Episodes(EpisodeCollection, Stateful):
    """A copy of some episodes, packed: an array per leaf for them all, and no Python object for each.

    `episodes[3]` is an independent episode, a slice, a list or a mask gives new `Episodes`, and `episodes["reward"]` is
    a read-only column with a row per step. Of a multi-agent episode it takes the agents' own. A chunk is joined
    to the earlier one that it continues, here and by `+`.

    >>> episodes = Episodes.from_columns({"obs": [1, 2, 3], "action": [7, 8, 9], "terminated": [0, 1, 1]})
    >>> episodes.lengths.tolist(), episodes[episodes.lengths > 1]["action"].tolist()
    ([2, 1], [7, 8])
    """

    __slots__ = ("_contents",)

    def __init__(self, episodes: AnyEpisodes = ()) -> None:
        if isinstance(episodes, Episodes):
            self._contents: Contents = episodes._current().with_chunks_joined()
        elif isinstance(episodes, EpisodeCollection):
            self._contents = episodes._current().in_memory().with_chunks_joined()
        else:
            self._contents = contents_of(episodes)

    @classmethod
    def from_columns(
        cls,
        columns: Any,
        *,
        names: Names | None = None,
        extras: Iterable[str] | None = None,
        last: Last = "auto",
        split: bool | None = None,
        shifted: bool | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> Episodes:
        """The episodes in columns with a row per step: a dict, `np.load`, an HDF5 file, a pandas or pyarrow table.

        It follows the rules of `read`, which describes the other arguments. The spaces decide how items nest.
        """
        # The rules for columns take a while to import, and most programs never need them.
        from lookback.packed.flat.columns import columns_in
        from lookback.packed.flat.groups import tables_in
        from lookback.packed.flat.plan import Plan

        given = Arguments.checked(names, extras, last, split, shifted)
        spaces = {
            "obs": check_space(observation_space, "observation_space"),
            "action": check_space(action_space, "action_space"),
        }
        tables, unused = tables_in(columns_in(columns), "", given.names)
        return cls._holding(
            Plan(lambda: (own._replace(spaces=spaces) for own in tables()), given, None, unused).contents()
        )

    def __add__(self, other: Iterable[SingleAgentEpisode | MultiAgentEpisode]) -> Episodes:
        if not isinstance(other, (EpisodeCollection, list, tuple)):
            return NotImplemented
        return self._holding(concatenated([self._contents, Episodes(other)._contents]).with_chunks_joined())

    @classmethod
    def _holding(cls, contents: Contents) -> Episodes:
        """An `Episodes` that holds these contents, which are in memory."""
        episodes = cls.__new__(cls)
        episodes._contents = contents
        return episodes

    def _set_columns(self, steps: PackedSteps, columns: dict[Any, Store]) -> None:
        self._contents = self._contents.with_columns(columns)

    def _drop_extra(self, key: Any) -> None:
        self._contents = self._contents.without_extra(key)

    def _set_label(self, name: Any, column: Any) -> None:
        steps, metadata = self._contents
        self._contents = Contents(steps, metadata.with_values(metadata.values_with(name, column)))

    def _trimmed(self, bounds: Bounds) -> Episodes:
        return self._holding(self._contents.trimmed(*bounds).in_memory())

    def _current(self) -> Contents:
        return self._contents

    def _selection(self, indices: Array) -> Episodes:
        return self._holding(self._contents.copied(indices))

    def _selection_of_all(self) -> Episodes:
        return self._fork(share=True)

    def _fork(self, share: bool) -> Episodes:
        return self._holding(self._contents) if share else self[:]

    def _state(self, copy: bool) -> dict[str, Any]:
        return state_of_contents(self._contents, copy)

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._contents = restored_contents(state, copy)
