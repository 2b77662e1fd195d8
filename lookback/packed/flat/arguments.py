"""`Arguments`: what a user may say about how columns are to be read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from lookback.arguments import flag, shown
from lookback.batches.keys import key_list
from lookback.packed.flat.names import checked_names

Last: TypeAlias = Literal["auto", "unknown", "terminal", "repeat", "drop"]
Names: TypeAlias = "Mapping[str, str | list[str] | Mapping[str, Any] | None]"
LASTS = get_args(Last)


class Arguments(NamedTuple):
    """The checked arguments that `from_columns`, `read` and `convert` share."""

    names: dict[str, Any]
    extras: list[Any] | None
    last: Last
    split: bool | None
    shifted: bool | None

    @staticmethod
    def checked(names: Any, extras: Iterable[str] | None, last: Any, split: Any, shifted: Any) -> Arguments:
        if not isinstance(last, str) or last not in LASTS:
            raise ValueError(f"last: expected one of {list(LASTS)}, found {shown(last)}")
        return Arguments(
            names=checked_names(names),
            extras=None if extras is None else list(key_list(extras, "extras")),
            last=last,  # type: ignore[arg-type]
            split=None if split is None else flag(split, "split"),
            shifted=None if shifted is None else flag(shifted, "shifted"),
        )

    @property
    def are_defaults(self) -> bool:
        return self == ({}, None, "auto", None, None)
