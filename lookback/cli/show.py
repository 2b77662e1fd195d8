"""`lookback show`."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

import lookback
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.cli import reading, summary
from lookback.cli.entries import Entries
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.interop.minari import from_minari
from lookback.items.descriptions import cell
from lookback.sources.saved import ENTRIES, HOLDERS, minari_dataset, parts_of
from lookback.sources.source import has_columns
from lookback.text import counted, printable

Entry: TypeAlias = "SingleAgentEpisode | MultiAgentEpisode | InfiniteLookbackBuffer"

_FIELDS = {
    "obs": "observations",
    "observation": "observations",
    "action": "actions",
    "reward": "rewards",
    "info": "infos",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="SOURCE", help=reading.SOURCE_HELP)
    parser.add_argument("--episode", type=int, metavar="N", help="show this episode's steps; -1 is the last")
    parser.add_argument("--sort", choices=["return", "length"], help="list the episodes from the lowest to the highest")
    parser.add_argument("--field", metavar="NAME", help="read one field: obs, action, reward, info or an extra")
    parser.add_argument("--index", type=_indices, help="which items of it: 3, 0,2,5 or a slice, as in --index=-4:")
    parser.add_argument("--fill", type=_number, metavar="X", help="pad with this where there is no item")
    parser.add_argument("--one-hot", action="store_true", help="one-hot the discrete leaves")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--plot", metavar="PNG", help="draw the episodes, or the chosen one, to this file")
    reading.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    given = reading.arguments_in(options)
    if given.are_defaults and not has_columns(options.file):
        return _show(_open(options.file), options)
    with reading.as_dataset(options.file, given, is_exact=False) as dataset:
        return _show(dataset, options, is_temporary=True)


def _show(value: Any, options: argparse.Namespace, is_temporary: bool = False) -> int:
    found = list(parts_of(value))
    entries = Entries([part for _, part in found])
    reads = options.field is not None or options.index is not None or options.fill is not None or options.one_hot
    chosen = _choose(entries, options.episode) if reads or options.episode is not None else None
    if options.plot is not None:
        episodes = (entry for entry in entries if not isinstance(entry, InfiniteLookbackBuffer))
        lookback.plot(list(episodes) if chosen is None else chosen).savefig(options.plot, dpi=110)
    if chosen is None:
        _print_summary(options, [] if is_temporary else found, entries)
    elif _is_some_steps(chosen, options):
        print(chosen.slice(options.index, len_lookback_buffer=0)._view(everything=True).text())  # type: ignore[union-attr]
    elif reads:
        result = _read(chosen, options)
        print(_json(result) if options.json else "\n".join(map(printable, _lines(result))))
    elif options.json:
        print(_json(summary.facts_of(chosen) | _fields(chosen)))
    else:
        print(printable(repr(chosen)), chosen._view(everything=True).text(), sep="\n")
        if places := ", ".join(summary.not_finite(chosen)):
            print(printable(f"NaN or infinity: {places}"))
    return 0


def _is_some_steps(entry: Entry, options: argparse.Namespace) -> bool:
    """Whether all that is asked for is a slice of an episode."""
    others = options.field is not None or options.fill is not None or options.one_hot or options.json
    return isinstance(options.index, slice) and not others and not isinstance(entry, InfiniteLookbackBuffer)


def _open(name: str) -> Any:
    dataset = minari_dataset(name)
    return lookback.load(name) if dataset is None else from_minari(dataset)


def _choose(entries: Entries, number: int | None) -> Entry:
    if not entries:
        raise ValueError("expected episodes or buffers in the file, found none")
    if number is None and len(entries) > 1:
        raise ValueError(f"there are {len(entries)} episodes; choose one with --episode")
    if not -len(entries) <= (number or 0) < len(entries):
        raise IndexError(f"--episode: expected 0 to {len(entries) - 1}, found {number}")
    return entries[(number or 0) % len(entries)]  # type: ignore[no-any-return]


def _print_summary(options: argparse.Namespace, found: list[tuple[str, Any]], entries: Entries) -> None:
    others = {place or "value": value for place, value in found if not isinstance(value, ENTRIES)}
    facts = summary.all_facts(entries)
    numbers = summary.sorted_numbers(facts, options.sort)
    if options.json:
        episodes = [{"number": number} | facts[number] for number in numbers]
        print(_json({"file": options.file, "steps": entries.steps, "episodes": episodes, "other": others}))
        return
    noun = "buffer" if facts and all("id" not in own for own in facts) else "episode"
    print(printable(f"{options.file}: {counted(len(entries), noun)}, {entries.steps} steps"))
    for place, value in list(others.items())[:40]:
        print(printable(f"{place}: {value!r}" if isinstance(value, HOLDERS) else f"{place}: {cell(value)}"))
    if entries:
        print(printable(f"first: {entries.repr_of_first()}"))
        print(*map(printable, summary.summary_lines(entries, facts, noun)), sep="\n")
        print(summary.table_of_facts(facts, numbers, noun).text())


def _fields(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, InfiniteLookbackBuffer):
        return {"items": list(entry)}
    if isinstance(entry, MultiAgentEpisode):
        return {
            "by_agent": {agent: summary.facts_of(own) | _fields(own) for agent, own in entry.agent_episodes.items()}
        }
    fields = {name: list(getattr(entry, name)) for name in ("observations", "actions", "rewards", "infos")}
    return {**fields, "extras": {key: list(buffer) for key, buffer in entry.extra_model_outputs.items()}}


def _read(entry: Entry, options: argparse.Namespace) -> Any:
    if isinstance(entry, InfiniteLookbackBuffer):
        if options.field is not None:
            raise ValueError("--field: a buffer has no fields; leave it out")
        return entry.get(options.index, fill=options.fill, one_hot_discrete=options.one_hot)
    if options.field is None:
        raise ValueError("--index, --fill and --one-hot read one field; choose it with --field")
    field = _FIELDS.get(options.field, options.field)
    if options.one_hot and field not in ("observations", "actions"):
        raise ValueError(f"--one-hot: expected the field obs or action, found {options.field!r}")
    if field not in _FIELDS.values():
        try:
            return entry.get_extra_model_outputs(field, options.index, fill=options.fill)
        except KeyError as error:
            raise KeyError(f"--field: expected obs, action, reward, info or an extra; {error.args[0]}") from None
    one_hot = {"one_hot_discrete": True} if options.one_hot else {}
    return getattr(entry, f"get_{field}")(options.index, fill=options.fill, **one_hot)


def _lines(value: Any, indent: str = "") -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, entry in value.items():
            yield f"{indent}{key}:"
            yield from _lines(entry, indent + "  ")
    else:
        yield from (indent + line for line in str(value).split("\n"))


def _json(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are strings, as is anything else that it lacks."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    is_plain = value is None or isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _indices(text: str) -> Any:
    try:
        if ":" in text:
            return slice(*(int(part) if part.strip() else None for part in text.split(":")))
        return [int(part) for part in text.split(",")] if "," in text else int(text)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"expected an index, a list such as 0,2 or a slice such as -4:, found {text!r}"
        ) from None


def _number(text: str) -> float:
    try:
        return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, found {text!r}") from None
