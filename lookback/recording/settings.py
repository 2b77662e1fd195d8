"""The arguments of `record` and of `Collector`, and the checks of `step` and `window` that follow from them."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from gymnasium.vector import AutoresetMode

from lookback.arguments import flag, integer, repeats, shown, warn
from lookback.batches.keys import key_list
from lookback.episodes.fields import ATTRIBUTES
from lookback.errors import EpisodeError
from lookback.items.layout import layout_of_space
from lookback.items.ragged import ragged_spaces
from lookback.items.spaces import Space
from lookback.items.steps import check_extra_names, extra_names
from lookback.packed.collection import EpisodeCollection
from lookback.packed.episodes import Episodes
from lookback.recording.windows import WindowShape
from lookback.replay.buffer import ReplayBuffer

if TYPE_CHECKING:
    from lookback.files.dataset.dataset import Dataset

ModeName = Literal["NextStep", "SameStep", "Disabled"]

_PARTS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}


class CommonArguments(TypedDict, total=False):
    """The keyword arguments of `record` for every kind of env."""

    lookback: int
    infos: bool
    info_fields: Iterable[str]
    keep_history: bool
    ragged: Iterable[str]


class GymnasiumArguments(CommonArguments, total=False):
    """The keyword arguments of `record` for a Gymnasium env."""

    into: ReplayBuffer | Dataset | None
    autoreset_mode: AutoresetMode | ModeName | None
    final_obs: bool


class ZooArguments(CommonArguments, total=False):
    """The keyword arguments of `record` for a PettingZoo env."""

    into: ReplayBuffer | Dataset | Mapping[Any, ReplayBuffer] | None


class Settings:
    """The checked arguments of `record`, or of `Collector`.

    Attributes:
        into, dataset, by_agent: Where steps go: to a replay buffer, to a dataset, or to a replay buffer for each agent.
            At most one of them is set.
        ragged: The space of each extra that was declared to be ragged.
        owner: What errors call the object that has these settings.
    """

    def __init__(
        self,
        lookback: int = 0,
        infos: bool = True,
        info_fields: Iterable[str] = (),
        into: Any = None,
        autoreset_mode: AutoresetMode | str | None = None,
        keep_history: bool = False,
        joint: bool = False,
        state: bool = False,
        *,
        final_obs: bool = True,
        ragged: Iterable[str] = (),
        owner: str = "recorder",
    ) -> None:
        self.owner = owner
        self.lookback = integer(lookback, "lookback")
        self.infos = flag(infos, "infos")
        self.info_fields = tuple(dict.fromkeys(key_list(info_fields, "info_fields")))
        self._set_into(into)
        self.autoreset_mode = None if autoreset_mode is None else mode_of(autoreset_mode)
        self.final_obs = flag(final_obs, "final_obs")
        self.ragged = ragged_spaces(ragged)
        self.keep_history = flag(keep_history, "keep_history")
        self.joint = flag(joint, "joint")
        self.state = flag(state, "state")
        check_extra_names([*self.info_fields, *self.ragged])
        if self.state and not self.joint:
            raise ValueError("state=True stores the env's state beside a team's observations; pass joint=True too")
        if self.joint and self.by_agent:
            raise ValueError("into: expected one replay buffer or dataset with joint=True, found one for each agent")

    def _set_into(self, into: Any) -> None:
        self.into: ReplayBuffer | None = None
        self.dataset: Dataset | None = None
        self.by_agent: dict[Any, ReplayBuffer] = {}
        if isinstance(into, ReplayBuffer):
            self.into = into
        elif isinstance(into, EpisodeCollection) and not isinstance(into, Episodes):
            self.dataset = into  # type: ignore[assignment]
            self.check_dataset()
        elif isinstance(into, Mapping) and into and all(isinstance(own, ReplayBuffer) for own in into.values()):
            self.by_agent = dict(into)
        elif into is not None:
            raise TypeError(
                f"into: expected a ReplayBuffer, a Dataset, or a dict of replay buffers by agent; found {shown(into)}"
            )

    def for_fork(self) -> Settings:
        """The settings of a fork, which has no replay buffer or dataset to write into."""
        result = copy.copy(self)
        result._set_into(None)
        return result

    def replays(self) -> list[tuple[ReplayBuffer, list[Any] | None]]:
        """Each replay buffer once, with the agents that it takes; None for all."""
        if not self.by_agent:
            return [] if self.into is None else [(self.into, None)]
        distinct = {id(self.by_agent[agent]): self.by_agent[agent] for agent in sorted(self.by_agent, key=repr)}
        return [(replay, [a for a, own in self.by_agent.items() if own is replay]) for replay in distinct.values()]

    def described(self) -> dict[str, Any]:
        """The settings as plain data, which a saved recording must match."""
        into: Any = "a dataset" if self.dataset is not None else None if self.into is None else "a replay buffer"
        if self.by_agent:
            into = {frozenset(agents or ()) for _, agents in self.replays()}
        names = "lookback", "infos", "info_fields", "final_obs", "keep_history", "joint", "state"
        return {name: getattr(self, name) for name in names} | {"into": into, "ragged": set(self.ragged)}

    def check_kind(self, is_zoo: bool = False, is_parallel: bool = False, is_single: bool = False) -> None:
        """Refuse what is only for another kind of env."""
        if self.joint and not is_parallel:
            remedy = "use its parallel_env, or aec_to_parallel" if is_zoo else "leave joint out"
            raise ValueError(f"joint=True: expected a PettingZoo parallel env, found another kind; {remedy}")
        if self.by_agent and not is_zoo:
            raise TypeError("into: expected one ReplayBuffer or Dataset for a Gymnasium env, found a dict")
        if self.autoreset_mode is not None and is_zoo:
            raise ValueError("autoreset_mode: only Gymnasium envs have one, found a PettingZoo env")
        if not self.final_obs and is_zoo:
            raise ValueError("final_obs=False: a PettingZoo env shows its agents' last observations, so leave it out")
        if self.autoreset_mode is AutoresetMode.SAME_STEP and is_single:
            hint = "; pass num_envs=1" if self.owner == "collector" else ""
            raise ValueError(
                f"autoreset_mode: a single env resets on the next step or not at all, found SameStep{hint}"
            )

    def check_mode(self, mode: AutoresetMode | None) -> None:
        """Refuse `final_obs=False` for envs that reset on the next step, as those do show their last observations."""
        if not self.final_obs and mode is AutoresetMode.NEXT_STEP:
            raise ValueError(
                "final_obs=False: an env that resets on the next step shows its last observations, so leave it out; "
                "if this one resets within the step, pass autoreset_mode='SameStep' too"
            )

    def check_dataset(self) -> None:
        """Refuse to go on if episodes go to a dataset that is closed, or is a reader."""
        if self.dataset is not None:
            self.dataset._check_writable()

    def check_extras(self, names: Collection[str]) -> None:
        """Refuse the names of extras that would collide with other fields."""
        check_extra_names(names)
        for name in self.info_fields:
            if name in names:
                raise ValueError(f"{name!r} is in info_fields, so it cannot be passed to step as well")
        for name in self.ragged:
            if name not in names and name not in self.info_fields:
                raise ValueError(f"ragged: expected the extra {name!r} in every step, found {list(names)}")

    def check_window(self, k: int, field: Any, pad: str, one_hot: bool, fields: Collection[Any]) -> WindowShape:
        """Refuse a window of a field that no step has, or one longer than the lookback."""
        k = integer(k, "k", 1)
        repeat = repeats(pad)
        if field not in ATTRIBUTES and field not in extra_names(fields) and field not in self.info_fields:
            known = list(dict.fromkeys([*ATTRIBUTES, *extra_names(fields), *self.info_fields]))
            raise ValueError(f"field: expected one of {known} (an extra counts once a step gave it), found {field!r}")
        needed = k - 1 if field == "obs" else k
        if needed > self.lookback:
            call = "record(env" if self.owner == "recorder" else "Collector(..."
            raise ValueError(
                f"a window of {k} of {field!r} needs {call}, lookback={needed}), found lookback={self.lookback}"
            )
        return WindowShape(k, repeat, one_hot)

    def fields_of(self, info: Any) -> dict[str, Any]:
        """The entries of one env's info that become fields."""
        return {name: entry_of(info, name) for name in self.info_fields}


def entry_of(info: Any, name: str) -> Any:
    """An entry of an info that is one of `info_fields`."""
    if not isinstance(info, Mapping) or name not in info:
        found = list(info) if isinstance(info, Mapping) else shown(info)
        raise ValueError(f"info_fields: expected {name!r} in the info of every step, found {found}")
    return info[name]


def check_result(result: Any, method: str) -> Any:
    """What a Gymnasium env returned, if it is not in the form of the older Gym."""
    parts = _PARTS[method]
    if not isinstance(result, (tuple, list)) or len(result) != len(parts):
        raise TypeError(f"expected the env's {method} to return ({', '.join(parts)}), found {shown(result)}")
    return result


def as_action(action: Any, space: Space | None) -> Any:
    """Envs take a tuple of numbers for an array, even one that lacks the shape of their space."""
    return list(action) if type(action) is tuple and space is not None and space.shape is not None else action


def warn_if_unlike(first: Any, space: Space) -> None:
    """The first action fixes the shapes of all later ones. Spaces can be sloppy, so this is no error."""
    expected = layout_of_space(space)
    try:
        expected.split_item(first, "action")
    except ValueError as error:
        warn(f"the first action does not fit {space}, and later ones must be like it ({error})")


def mode_of(mode: Any) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        known = [known.value for known in AutoresetMode]
        raise ValueError(f"autoreset_mode: expected an AutoresetMode or one of {known}, found {shown(mode)}") from None


def needs_reset(why: str) -> EpisodeError:
    return EpisodeError(f"expected a call to reset, because {why}")


NOT_RESET = "the recording has not seen one yet"
ENDED = "the episode has ended"
INTERRUPTED = "the last call failed, so the next step would not follow from what is recorded"
REMADE = (
    "this is a copy, and its env was made anew; fork, or get_recording with keep_history=True, keeps an env as it is"
)
RESUMED = "the recording was set without the env's history, which keep_history=True would have kept"
PAUSED = "check_fork is stepping the env"
UNDECLARED = (
    "If the env resets itself within the step and never shows last observations, pass final_obs=False to record; "
    "if it does so on the next step, pass autoreset_mode='NextStep'"
)
