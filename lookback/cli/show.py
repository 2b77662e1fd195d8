"""`lookback show`."""

from __future__ import annotations

import argparse
import json
import math
import numbers
import re
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

import lookback
from lookback import plots
from lookback.arguments import number as checked_number
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.indices import step_bounds
from lookback.cli import reading, summary
from lookback.cli.entries import Entries
from lookback.cli.video import write_video
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.facts import Entry, Facts, Ranges, facts_of, places_not_finite
from lookback.interop.minari import from_minari
from lookback.items.descriptions import brief
from lookback.sources.saved import ENTRIES, HOLDERS, minari_dataset, parts_of
from lookback.sources.source import has_columns, loaded
from lookback.text import counted, printable, some_of

_DPI = 110
_DEFAULT_FPS = 30.0
_FPS_RANGE = (0.1, 1000.0)
_MOST_OTHER_VALUES = 40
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
    parser.add_argument("--field", metavar="NAME", help="read obs, action, reward, info, an extra, or a part of one")
    parser.add_argument("--index", type=_indices, help="which steps or items: 3, 0,2,5 or a slice, as in --index=-4:")
    parser.add_argument("--fill", type=_number, metavar="X", help="pad with this where there is no item")
    parser.add_argument("--one-hot", action="store_true", help="one-hot the discrete leaves")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--plot", metavar="PNG", help="draw the episodes, or the chosen one, to this file")
    parser.add_argument("--video", metavar="MP4", help="write the chosen episode's cameras side by side to this file")
    parser.add_argument("--fps", type=float, metavar="N", help="its frames a second (default: the label fps, or 30)")
    reading.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    _check(options)
    given = reading.arguments_in(options)
    if given.are_defaults and not has_columns(options.file):
        return _show(_open(options.file), options)
    with reading.as_dataset(options.file, given, is_exact=False) as dataset:
        return _show(dataset, options, is_temporary=True)


def _show(value: Any, options: argparse.Namespace, is_temporary: bool = False) -> int:
    found = list(parts_of(value))
    entries = Entries([part for _, part in found])
    reads = options.field is not None or options.fill is not None or options.one_hot
    is_of_one = reads or any(given is not None for given in (options.episode, options.index, options.video))
    if not is_of_one:
        facts, ranges = entries.facts(), entries.ranges()
        if options.plot is not None:
            _plot_all(entries, facts, ranges).savefig(options.plot, dpi=_DPI)
        _print_summary(options, [] if is_temporary else found, entries, facts, ranges)
        return 0
    number = _chosen_number(entries, options.episode)
    if options.plot is not None:
        lookback.plot(_steps_of(entries[number], options.index)).savefig(options.plot, dpi=_DPI)
    if options.video is not None:
        _save_video(entries, number, options)
    elif reads or (options.index is not None and (options.json or not isinstance(options.index, slice))):
        _print_items(entries[number], options)
    elif options.json:
        entry = entries[number]
        print(_json(facts_of(entry) | _fields(entry)))
    else:
        _print_steps(entries, number, options)
    return 0


def _check(options: argparse.Namespace) -> None:
    """Refuse flags that do not go together, before a large source is read."""
    if (options.plot is not None or options.video is not None) and not isinstance(options.index, (slice, type(None))):
        raise ValueError(f"--index: expected a slice to plot or to watch, such as 50:70, found {options.index}")
    if options.video is not None and not options.video.lower().endswith(".mp4"):
        raise ValueError(f"--video: expected the name of an .mp4 file, found {options.video!r}")
    if options.video is not None and (options.field is not None or options.json):
        raise ValueError("--video writes all the cameras of an episode; leave out --field and --json")
    if options.fps is not None:
        checked_number(options.fps, "--fps", *_FPS_RANGE)


def _open(name: str) -> Any:
    dataset = minari_dataset(name)
    return loaded(name) if dataset is None else from_minari(dataset)


def _chosen_number(entries: Entries, number: int | None) -> int:
    if not entries:
        raise ValueError("expected episodes or buffers in the file, found none")
    if number is None and len(entries) > 1:
        raise ValueError(f"there are {len(entries)} episodes; choose one with --episode")
    if not -len(entries) <= (number or 0) < len(entries):
        raise IndexError(f"--episode: expected 0 to {len(entries) - 1}, found {number}")
    return (number or 0) % len(entries)


def _steps_of(entry: Any, index: slice | None) -> Any:
    """The steps of an episode that `--index` names."""
    is_whole = index is None or isinstance(entry, InfiniteLookbackBuffer)
    return entry if is_whole else entry.slice(index, len_lookback_buffer=0)


def _plot_all(entries: Entries, facts: list[Facts], ranges: Ranges) -> Any:
    if sum("id" in own for own in facts) > plots.MOST_IN_DETAIL:
        return plots.overview(facts, ranges)
    return plots.plot([entry for entry in entries if not isinstance(entry, InfiniteLookbackBuffer)])


def _save_video(entries: Entries, number: int, options: argparse.Namespace) -> None:
    cameras, episode = entries.cameras_of(number), entries.without_frames(number)
    if not cameras:
        raise ValueError(f"--video: expected observations that have images, found {entries.repr_of(number)}")
    start, stop = step_bounds(options.index or slice(None), len(episode))
    times = facts_of(episode)["t_started"] + np.arange(start, stop + 1)
    label = episode.custom_data.get("fps")
    is_rate = isinstance(label, numbers.Real) and _FPS_RANGE[0] <= float(label) <= _FPS_RANGE[1]
    fps = options.fps or (float(label) if is_rate else _DEFAULT_FPS)
    write_video(options.video, cameras, times, fps)
    names = ", ".join(camera.name for camera in cameras)
    print(printable(f"{options.video}: t={times[0]}..{times[-1]} at {fps:g} frames a second; from the left: {names}"))


def _print_items(entry: Entry, options: argparse.Namespace) -> None:
    result = _read(entry, options)
    print(_json(result) if options.json else "\n".join(map(printable, _lines(result))))


def _print_steps(entries: Entries, number: int, options: argparse.Namespace) -> None:
    entry = entries.without_frames(number)
    is_buffer = isinstance(entry, InfiniteLookbackBuffer)
    if options.index is not None:
        if is_buffer:
            return _print_items(entry, options)
        return print(_steps_of(entry, options.index)._view(everything=True).text())
    print(*map(printable, [entries.repr_of(number), *([] if is_buffer else entry._label_lines())]), sep="\n")
    print(entry._view(everything=True).text())
    if places := ", ".join(places_not_finite(entry)):
        print(printable(f"NaN or infinity: {places}"))


def _print_summary(
    options: argparse.Namespace, found: list[tuple[str, Any]], entries: Entries, facts: list[Facts], ranges: Ranges
) -> None:
    others = {place or "value": value for place, value in found if not isinstance(value, ENTRIES)}
    order = summary.sorted_numbers(facts, options.sort)
    if options.json:
        episodes = [{"number": number} | facts[number] for number in order]
        print(_json({"file": options.file, "steps": entries.steps, "episodes": episodes, "other": others}))
        return
    noun = "buffer" if facts and all("id" not in own for own in facts) else "episode"
    print(printable(f"{options.file}: {counted(len(entries), noun)}, {entries.steps} steps"))
    lines = [f"{place}: {repr(own) if isinstance(own, HOLDERS) else brief(own)}" for place, own in others.items()]
    for line in some_of(lines, _MOST_OTHER_VALUES):
        print(printable(line))
    if entries:
        print(printable(f"first: {entries.repr_of(0)}"))
        print(*map(printable, summary.summary_lines(entries, facts, ranges, noun)), sep="\n")
        print(summary.table_of_facts(facts, order, noun).text())


def _fields(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, InfiniteLookbackBuffer):
        return {"items": list(entry)}
    if isinstance(entry, MultiAgentEpisode):
        return {"by_agent": {agent: facts_of(own) | _fields(own) for agent, own in entry.agent_episodes.items()}}
    fields = {name: list(getattr(entry, name)) for name in ("observations", "actions", "rewards", "infos")}
    return {**fields, "extras": {key: list(buffer) for key, buffer in entry.extra_model_outputs.items()}}


def _read(entry: Entry, options: argparse.Namespace) -> Any:
    if isinstance(entry, InfiniteLookbackBuffer):
        if options.field is not None:
            raise ValueError("--field: a buffer has no fields; leave it out")
        return entry.get(options.index, fill=options.fill, one_hot_discrete=options.one_hot)
    if options.field is None:
        raise ValueError("--index, --fill and --one-hot read one field; choose it with --field, or give --index A:B")
    if isinstance(entry, SingleAgentEpisode) and (part := entry._part_named(options.field)).path:
        return reduce(getitem, part.path, _read_field(entry.fork().finalize(), part.key, options))
    return _read_field(entry, options.field, options)


def _read_field(entry: SingleAgentEpisode | MultiAgentEpisode, name: str, options: argparse.Namespace) -> Any:
    field = _FIELDS.get(name, name)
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
