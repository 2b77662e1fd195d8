"""Which column of a table means what."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from lookback.arguments import mapping, shown
from lookback.packed.flat.columns import Column, Group, Single, Stacked, Table, Unreadable
from lookback.text import printable

# By our name, the others that release 0.2 knew. Spelled just so, they win over any other match.
_FIRST_KNOWN = {
    "obs": ("obs", "observations", "observation.state"),
    "next_obs": ("next_obs", "next_observations", "new_obs"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards", "next.reward"),
    "terminated": ("terminated", "terminals", "terminateds", "terminations"),
    "truncated": ("truncated", "timeouts", "truncateds", "truncations"),
    "done": ("done", "dones", "next.done", "episode_terminals"),
    "episode": ("episode", "eps_id", "episode_index"),
    "first": ("first", "episode_starts"),
    "t": ("t",),
    "last": (),
    "valids": ("valids",),
    "ends": (),
    "last_obs_unknown": (),
    "not_terminated": (),
    "env": (),
}
_ALSO_KNOWN = {
    "next_obs": ("next.observation", "next.obs", "next.observation.state"),
    "action": ("acts",),
    "reward": ("rews",),
    "terminated": ("is_terminal", "is_terminated", "term", "next.terminated"),
    "truncated": (
        *("is_truncated", "trunc", "next.truncated"),
        *(f"{within}TimeLimit.truncated" for within in ("", "info.", "infos.", "info/", "infos/")),
    ),
    "not_terminated": ("not_done",),
    "episode": ("episode_id",),
    "first": ("is_first",),
    "t": ("frame_index",),
    "last": ("is_last",),
    "ends": ("episode_ends",),
    "last_obs_unknown": ("last_obs_unknown",),
}
OUR_NAMES = tuple(_FIRST_KNOWN)
_ONLY_EXACTLY = ("t", "valids")
_IF_NO_OBSERVATION = ("state", "image")
_NESTED = ("obs", "next_obs", "action")
FLAG_NAMES = ("terminated", "truncated", "done")
BOUNDARIES = ("next_obs", *FLAG_NAMES, "not_terminated", "episode", "first", "t", "last", "valids", "ends")
_LIKELY = {
    "reward": r"(\b|_)rew|^r$",
    "episode": r"^(ep|eps|episodes?|traj|trajectory)[ _]?(id|ids|idx|no|num|number)?$",
    "terminated": r"terminal|terminat",
    "truncated": r"truncat|timeout",
    "done": r"(\b|_)done",
}
_TOKEN = re.compile(r"\[([\d, ]+)\]|\.([^.\[\]]+)")
_MOST_SHOWN = 40
_TO = " to "  # Numbered columns go by their first and last name, as in "obs_0 to obs_3".


def plain_name(name: Any) -> str:
    """A name in lower case and in the singular, with no spaces around it and underscores for those within."""
    return re.sub(r"[ -]", "_", str(name).strip().lower()).removesuffix("s")


_PLAIN = {
    ours: {plain_name(name) for name in (*first, *_ALSO_KNOWN.get(ours, ())) if name not in _ONLY_EXACTLY}
    for ours, first in _FIRST_KNOWN.items()
}


class Meanings(NamedTuple):
    """The columns of a table, sorted.

    Attributes:
        known: By our name, such as "obs", the column that has that meaning.
        sources: Likewise, what the table calls it.
        columns: All, by the table's names. Those such as `obs[0]` have been put together.
        others: The names of those that have no meaning.
        given: Our names for which the user, or the table's layout, has said what the column is or that there is none.
    """

    known: dict[str, Column]
    sources: dict[str, str]
    columns: dict[Any, Column]
    others: list[Any]
    given: Collection[str]


def checked_names(names: Any) -> dict[str, Any]:
    given = mapping(names, "names")
    for ours, theirs in given.items():
        if ours not in _FIRST_KNOWN:
            raise ValueError(printable(f"names: expected keys among {list(_FIRST_KNOWN)}, found {ours!r}"))
        if isinstance(theirs, (list, Mapping)) and not (ours in (*_NESTED, "episode") and theirs):
            raise TypeError(f"names: expected one column for {ours!r}, found {shown(theirs)}")
    return given


def has_actions(columns: Iterable[Any], names: Mapping[str, Any]) -> bool:
    """Whether any of these names is that of the actions, or of a part of them. Layouts find their tables by this."""
    wanted = _PLAIN["action"] if names.get("action") is None else set(map(_stem, _named_in(names["action"])))
    return any(_stem(name) in wanted or plain_name(name) in wanted for name in columns)


def episode_column(columns: dict[Any, Column], names: Mapping[str, Any]) -> Column | None:
    """The column of episode ids, if there is one."""
    if "episode" in names:
        return None if names["episode"] is None else _given_column("episode", names["episode"], columns)
    found = _match("episode", _FIRST_KNOWN["episode"], _PLAIN["episode"], list(columns), columns)
    return None if found is None else found[1]


def meanings_in(table: Table, names: Mapping[str, Any], extras: Collection[Any]) -> Meanings:
    given = {**table.names, **names}
    if given.get("obs") is not None and "next_obs" not in given:
        given |= _next_obs_like(given["obs"], table.columns)
    named = [name for theirs in given.values() for name in _named_in(theirs)]
    columns = dict(table.columns) if table.names else _with_arrays(table.columns, [*named, *extras])
    known = {ours: _given_column(ours, theirs, columns) for ours, theirs in given.items() if theirs is not None}
    sources = {ours: "+".join(map(str, _named_in(given[ours]))) for ours in known}
    others = [name for name, column in columns.items() if name not in named and not _is_empty(column)]
    chosen_from = {
        _stem(name) for ours in ("obs", "next_obs") for name in _named_in(given.get(ours)) if name not in columns
    }
    for name in (name for name in others if plain_name(name) in chosen_from and name not in extras):
        columns[name] = Unreadable("has parts that were not named")  # It would hold the chosen parts a second time.

    def take(ours: str, found: tuple[str, Column, list[Any]] | None) -> None:
        if found is not None:
            sources[ours], known[ours], used = found
            others[:] = [name for name in others if name not in used]

    for ours in (ours for ours in _FIRST_KNOWN if ours not in given):
        if ours == "not_terminated" and "terminated" in known:
            continue
        usable = [name for name in others if ours in FLAG_NAMES or not isinstance(columns[name], Single)]
        take(ours, _match(ours, _FIRST_KNOWN[ours], _PLAIN[ours], usable, columns))
    for name in _IF_NO_OBSERVATION if "obs" not in given else ():
        if "obs" not in known:
            take("obs", _match("obs", (), {name}, others, columns))
    if "next_obs" not in known and "next_obs" not in given and "obs" in known:  # As `next_state` is to `state`.
        stem = _stem(sources["obs"].partition(_TO)[0])
        take("next_obs", _match("next_obs", (), {f"next_{stem}", f"next.{stem}"}, others, columns))
    for ours in (ours for ours in ("obs", "action") if ours not in known):
        for name in (name for name in columns if plain_name(name) in _PLAIN[ours] and _is_empty(columns[name])):
            raise ValueError(
                printable(f"{name!r} is empty; say which of {_listed(columns)} to take, with names={{{ours!r}: ...}}")
            )
        raise ValueError(
            printable(
                f"expected a column for {ours!r}, named any of {list(_FIRST_KNOWN[ours])}, found {_listed(columns)}; "
            )
            + f"say which it is with names={{{ours!r}: ...}}"
        )
    if "ends" not in known and "ends" not in given and _has_inner_bounds(columns, known):
        take("ends", ("indices", columns["indices"], ["indices"]))
    settled = {*known, *given, *(["episode"] if table.is_episode else [])}
    _refuse_near_misses([name for name in others if columns[name].size == known["action"].size], settled)
    _refuse_masks(others, settled)
    return Meanings(known, sources, columns, others, given.keys())


def _next_obs_like(obs: Any, columns: dict[Any, Column]) -> dict[str, Any]:
    """The entry of `names` that has `next_x` wherever that of the observations has `x`; none if any is missing."""

    def renamed(theirs: Any) -> Any:
        if isinstance(theirs, Mapping):
            return {key: renamed(own) for key, own in theirs.items()}
        return list(map(renamed, theirs)) if isinstance(theirs, list) else f"next_{theirs}"

    try:
        _given_column("next_obs", renamed(obs), columns)
    except ValueError:
        return {}
    return {"next_obs": renamed(obs)}


def _has_inner_bounds(columns: dict[Any, Column], known: dict[str, Column]) -> bool:
    """Whether it is in the layout of imitation: bounds between episodes, each of which has one more observation."""
    sizes = [own and own.size for own in (columns.get("indices"), known["action"], known["obs"])]
    return None not in sizes and sizes[0] + sizes[1] + 1 == sizes[2]  # type: ignore[operator]


def _match(
    ours: str, exact: Collection[str], plain: Collection[str], names: list[Any], columns: dict[Any, Column]
) -> tuple[str, Column, list[Any]] | None:
    """What the table calls the column with some meaning; that column; and the names of those that it is made of."""
    found = [name for name in exact if name in names] or [name for name in names if plain_name(name) in plain]
    if len(found) > 1:
        raise ValueError(
            printable(f"expected one column for {ours!r}, found {found} among {_listed(columns)}; ")
            + printable(f"choose with names={{{ours!r}: {found[0]!r}}}")
        )
    if found:
        return str(found[0]), columns[found[0]], found
    if ours not in _NESTED:
        return None
    paths: dict[tuple[str, ...], str] = {}
    numbered: dict[int, str] = {}
    for name in (name for name in names if isinstance(name, str)):
        keys = re.split(r"[./]", name.strip())
        cut = next((cut for cut in (1, 2) if keys[cut:] and plain_name(".".join(keys[:cut])) in plain), None)
        if cut is not None:
            _put_once(paths, tuple(keys[cut:]), name, ours)
        elif (parts := re.fullmatch(r"(.*?)[ _]?([0-9]+)", name.strip())) and plain_name(parts[1]) in plain:
            _put_once(numbered, int(parts[2]), name, ours)
    if paths:
        used = list(paths.values())
        return f"{_stem(used[0])}.*", nested_by({path: columns[name] for path, name in paths.items()}), used
    if numbered and min(numbered) <= 1 and max(numbered) - min(numbered) == len(numbered) - 1:
        used = [numbered[number] for number in sorted(numbered)]
        return f"{used[0]}{_TO}{used[-1]}", Stacked({name: columns[name] for name in used}, (len(used),)), used
    return None


def _put_once(parts: dict[Any, str], place: Any, name: str, ours: str) -> None:
    """Note the column for one part of a field. A second for the same part would take its place in silence."""
    if place in parts:
        raise ValueError(
            printable(f"expected one column for each part of {ours!r}, found both {parts[place]!r} and {name!r}; ")
            + f"list those to take, with names={{{ours!r}: [...]}}"
        )
    parts[place] = name


def nested_by(columns: dict[tuple[Any, ...], Column]) -> Group:
    """Columns in dicts, by their paths. If one path is the start of another, the longer one's key keeps a dot."""
    parts: dict[Any, Column] = {}
    for key in dict.fromkeys(path[0] for path in columns):
        within = {path[1:]: column for path, column in columns.items() if path[0] == key}
        if () in within:
            parts |= {".".join((key, *path)): column for path, column in within.items()}
        else:
            parts[key] = nested_by(within)
    return Group(parts)


def _with_arrays(columns: dict[Any, Column], left_alone: list[Any]) -> dict[Any, Column]:
    """The columns, with those such as `obs[0]` and `obs[1]` put together."""
    by_stem: dict[str, dict[Any, tuple[Any, ...]]] = {}
    for name in columns:
        if isinstance(name, str) and "[" in name and name not in left_alone:
            stem, bracket, rest = name.strip().partition("[")
            if (tokens := _tokens(bracket + rest)) is not None:
                by_stem.setdefault(stem.strip(), {})[name] = tokens
    result = dict(columns)
    for stem, parts in by_stem.items():
        if (
            stem not in columns
            and (whole := _assembled({path: (n, columns[n]) for n, path in parts.items()})) is not None
        ):
            result = {stem if name in parts else name: whole if name in parts else own for name, own in result.items()}
    return result


def _tokens(text: str) -> tuple[Any, ...] | None:
    """The keys and the indices in a text such as "[0].pos[1,2]"; None if it has anything else."""
    if _TOKEN.sub("", text):
        return None
    return tuple(key or tuple(map(int, re.findall(r"\d+", index))) for index, key in _TOKEN.findall(text))


def _assembled(parts: dict[tuple[Any, ...], tuple[Any, Column]]) -> Column | None:
    """One column from named ones at these paths of keys and indices; None if some are missing."""
    if () in parts:
        return parts[()][1] if len(parts) == 1 else None
    heads = list(dict.fromkeys(path[0] for path in parts))
    indices = sorted(head for head in heads if isinstance(head, tuple))
    shape = tuple(max(axis) + 1 for axis in zip(*indices, strict=False))
    if indices and (
        math.prod(shape) != len(heads) or len({len(index) for index in indices}) > 1 or len(indices) < len(heads)
    ):
        return None
    if indices and all(len(path) == 1 for path in parts):
        return Stacked(dict(parts[(index,)] for index in indices), shape)
    within = [
        _assembled({path[1:]: own for path, own in parts.items() if path[0] == head}) for head in indices or heads
    ]
    found = [column for column in within if column is not None]
    if len(found) < len(within) or len(shape) > 1:
        return None
    return Group(dict(enumerate(found)), tuple) if indices else Group(dict(zip(heads, found, strict=True)))


def _given_column(ours: str, theirs: Any, columns: dict[Any, Column]) -> Column:
    """The column that the user has named. A list of names is put side by side, and a dict of them nests."""
    if isinstance(theirs, Mapping):
        return Group({key: _given_column(ours, own, columns) for key, own in theirs.items()})
    if isinstance(theirs, list):
        parts = {name: _given_column(ours, name, columns) for name in theirs}
        return Group(parts) if ours == "episode" else Stacked(parts, (len(parts),), joins_vectors=True)
    if theirs in columns:
        return columns[theirs]
    column: Column | None = Group(columns)
    for key in re.split(r"[./]", str(theirs)):
        column = column.parts.get(key) if isinstance(column, Group) else None
    if column is None:
        raise ValueError(printable(f"names: expected a column {theirs!r} for {ours!r}, found {_listed(columns)}"))
    return column


def _named_in(theirs: Any) -> list[Any]:
    if isinstance(theirs, (list, Mapping)):
        return [name for own in (theirs.values() if isinstance(theirs, Mapping) else theirs) for name in _named_in(own)]
    return [] if theirs is None else [theirs]


def _stem(name: Any) -> str:
    """A name less what says which part of a field it is, as `obs` is of `obs.pos[0]` and of `obs_1`."""
    return plain_name(re.sub(r"[ _]?[0-9]+$", "", re.split(r"[./\[]", str(name).strip())[0]))


def _is_empty(column: Column) -> bool:
    return isinstance(column, Group) and not column.parts


def _listed(columns: Collection[Any]) -> str:
    more = len(columns) - _MOST_SHOWN
    return str(list(columns)[:_MOST_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _refuse_near_misses(others: list[Any], settled: set[str]) -> None:
    """Refuse a column whose name suggests a reward or an episode's end, if no other column gives that."""
    for ours, pattern in _LIKELY.items():
        is_settled = ours in settled if ours == "reward" else not settled.isdisjoint(BOUNDARIES)
        for name in () if is_settled else [name for name in others if re.search(pattern, str(name).strip().lower())]:
            outcome = "all rewards would be 0" if ours == "reward" else "all rows would be one episode"
            raise ValueError(
                printable(f"the column {name!r} has no known meaning, so {outcome}; give it one with ")
                + printable(f"names={{{ours!r}: {name!r}}}, or say that this is right with names={{{ours!r}: None}}")
            )


def _refuse_masks(others: list[Any], settled: set[str]) -> None:
    """Beside `dones`, jaxrl's `masks` is 0 where an end is a termination. Other tools use the word for other things."""
    if "masks" in others and "done" in settled and settled.isdisjoint(("terminated", "truncated", "not_terminated")):
        raise ValueError(
            "each done row would count as terminated; if the column 'masks' is 0 where that is so, as in jaxrl, pass "
            "names={'not_terminated': 'masks'}, or else names={'not_terminated': None}"
        )
