"""Pictures of episodes, on matplotlib."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lookback.arguments import optional_module
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import AnyEpisodes, episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.facts import Facts, Ranges, column_of_fact, facts_of, facts_of_collection, ranges_of, ranges_of_collection
from lookback.items.accessors import Leaf
from lookback.items.cameras import as_picture, is_camera, spread_over
from lookback.items.columns import finite_rows
from lookback.items.paths import dotted, starts_with_key
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection
from lookback.storage.arrays import ArrayStore
from lookback.text import counted, printable, shortened, some_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_IN_DETAIL = 20
_MOST_LEAVES = 4
_MOST_LINES = 8
_MOST_LANES = 8
_MOST_ODD_ONES = 3  # On each side of the middle.
_FRAMES = 8

_Panel = tuple[str, Callable[[Any], None]]  # The label of its axis, and what draws on that.


class _Piece(NamedTuple):
    """One agent's part of one episode, and where on the time axis each of its observations lies."""

    agent: Any
    episode: SingleAgentEpisode
    x: Array


def plot(episodes: AnyEpisodes) -> Figure:
    """A figure of a few episodes step by step, or of many with a point for each.

    Up to 20 episodes lie side by side, with their rewards, actions and observations over time. Images show as a strip
    of frames, and each agent has a lane. Of more, it shows each one's return, its length and its largest
    observation and action, with the numbers of the odd ones.

    It needs the `plot` extra, and opens no window: show the figure in a notebook, or call its `savefig`.
    """
    _matplotlib()  # If it is missing, that is said before many episodes are read.
    if isinstance(episodes, EpisodeCollection) and len(episodes) > MOST_IN_DETAIL:
        return overview(facts_of_collection(episodes), ranges_of_collection(episodes))
    found = episode_list(episodes)
    return overview(list(map(facts_of, found)), ranges_of(found)) if len(found) > MOST_IN_DETAIL else _in_detail(found)


def overview(facts: list[Facts], ranges: Ranges) -> Figure:
    """A point for each episode at its number. Numbers stand beside the points that lie far from the others."""
    panels = {"return": column_of_fact(facts, "return"), "length": column_of_fact(facts, "steps")}
    for key in ("obs", "action"):
        if sizes := [np.abs(own) for name, own in ranges.items() if starts_with_key(name, key)]:
            panels[f"largest |{key}|"] = np.fmax.reduce(np.hstack(sizes), 1)
    figure = _new_figure(1 + 1.8 * len(panels))
    axes = figure.subplots(len(panels), 1, sharex=True)
    not_finite = np.flatnonzero([not own["finite"] for own in facts])
    for axis, (label, values) in zip(axes, panels.items(), strict=True):
        axis.plot(values, linestyle="", marker=".", markersize=6 if len(facts) < 500 else 3, rasterized=True)
        if len(not_finite):
            axis.plot(not_finite, values[not_finite], linestyle="", marker="x", color="red")
        for number in _odd_ones(values):
            axis.annotate(str(number), (number, values[number]), xytext=(4, 3), textcoords="offset points", fontsize=8)
        axis.set_ylabel(label)
        axis.margins(y=0.15)
        axis.spines[["top", "right"]].set_visible(False)
    axes[1].yaxis.get_major_locator().set_params(integer=True)
    axes[-1].xaxis.get_major_locator().set_params(integer=True)
    axes[-1].set_xlabel("episode")
    if len(not_finite):
        numbers = ", ".join(some_of(list(map(str, not_finite)), 2 * _MOST_ODD_ONES))
        axes[0].set_title(f"NaN or infinity in {counted(len(not_finite), 'episode')}: {numbers}", color="red", size=9)
    figure.suptitle(f"{counted(len(facts), 'episode')}, {sum(own['steps'] for own in facts)} steps", fontsize=11)
    return figure


def _odd_ones(values: Array) -> list[int]:
    """The places of the few values that lie farthest outside the middle half, unless many share such a value."""
    places = np.flatnonzero(np.isfinite(values))
    if not len(places):
        return []
    finite = values[places]
    low, middle, high = np.percentile(finite, [25, 50, 75])
    is_odd = (finite < low - 2 * (high - low)) | (finite > high + 2 * (high - low))
    _, groups, counts = np.unique(finite, return_inverse=True, return_counts=True)
    is_odd &= counts[groups] <= _MOST_ODD_ONES
    distances = np.abs(finite - middle)
    is_odd &= distances >= distances.max() / 20  # Beside a far larger one, it would look like all the others.
    farthest_first = np.argsort(-distances)
    above, below = (farthest_first[(is_odd & side)[farthest_first]] for side in (finite > middle, finite < middle))
    return [int(place) for place in places[[*above[:_MOST_ODD_ONES], *below[:_MOST_ODD_ONES]]]]


def _matplotlib() -> Any:
    return optional_module("matplotlib.figure", "matplotlib")


def _new_figure(height: float) -> Figure:
    return _matplotlib().Figure(figsize=(11, height), layout="constrained")  # type: ignore[no-any-return]


def _in_detail(found: list[SingleAgentEpisode | MultiAgentEpisode]) -> Figure:
    pieces, borders = _pieces(found)
    agents = list({piece.agent: None for piece in pieces})
    is_multi = any(isinstance(episode, MultiAgentEpisode) for episode in found)
    panels: list[_Panel] = []
    if is_multi:
        panels.append(("", partial(_lanes, pieces=pieces, agents=agents)))
    most_leaves, left_out = 1 if len(agents) > 2 else _MOST_LEAVES, 0
    for agent in agents[:_MOST_LANES]:
        own = [piece for piece in pieces if piece.agent == agent]
        for of_field in _panels_by_field(own, f"{_label(agent)}\n" if is_multi else ""):
            panels += of_field[:most_leaves]
            left_out += len(of_field[most_leaves:])
    if not panels:
        raise ValueError(f"expected an episode with an observation to plot, found {len(found)} with none")
    figure = _new_figure(0.7 + 1.5 * len(panels))
    axes = figure.subplots(len(panels), 1, sharex=True, squeeze=False)[:, 0]
    for axis, (label, draw) in zip(axes, panels, strict=True):
        draw(axis)
        axis.set_ylabel(label, fontsize=9)
        axis.spines[["top", "right"]].set_visible(False)
        for border in borders:
            axis.axvline(border, color="0.6", linewidth=0.8, linestyle=":")
    if borders:
        _number_episodes(axes[0], [len(episode) for episode in found])
    axes[-1].set_xlabel("env step" + (", episodes side by side" if borders else ""))
    axes[-1].xaxis.get_major_locator().set_params(integer=True)
    more = f"; details for {_MOST_LANES} of {len(agents)} agents" if len(agents) > _MOST_LANES else ""
    more += f"; {counted(left_out, 'more panel')} left out" if left_out else ""
    figure.suptitle(f"{counted(len(found), 'episode')}, {sum(map(len, found))} steps{more}", fontsize=11)
    return figure


def _number_episodes(axis: Any, lengths: list[int]) -> None:
    """Write each episode's number above its middle."""
    top, widths = axis.secondary_xaxis("top"), np.add(lengths, 1)
    top.set_xticks(widths.cumsum() - widths / 2, list(map(str, range(len(lengths)))), fontsize=8)
    top.set_xlabel("episode", fontsize=9)
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)


def _pieces(episodes: list[SingleAgentEpisode | MultiAgentEpisode]) -> tuple[list[_Piece], list[float]]:
    pieces, borders = [], []
    offset = 0 if len(episodes) != 1 else getattr(episodes[0], "t_started", getattr(episodes[0], "env_t_started", 0))
    for episode in episodes:
        if isinstance(episode, MultiAgentEpisode):
            for agent, own in episode.agent_episodes.items():
                times = np.array(episode._tracks[agent].seen[own.actions.lookback :]) - episode.env_t_started
                pieces.append(_Piece(agent, own.fork().finalize(), offset + times.clip(0)))
        elif episode.is_reset:
            pieces.append(_Piece(None, episode.fork().finalize(), offset + np.arange(len(episode) + 1)))
        offset += len(episode) + 1
        borders.append(offset - 0.5)
    return pieces, borders[:-1]


def _panels_by_field(pieces: list[_Piece], prefix: str) -> Iterator[list[_Panel]]:
    """For rewards, actions and observations in turn, a panel for each leaf of numbers."""
    for name, field in (("reward", "rewards"), ("action", "actions"), ("obs", "observations")):
        series: dict[Any, list[tuple[Array, Array]]] = {}
        for piece in pieces:
            for path, values in _numeric_leaves(getattr(piece.episode, field)):
                series.setdefault((path, values.shape[1:]), []).append((piece.x[: len(values)], values))
        yield [(prefix + _label(dotted(name, path)), _drawing_of(parts)) for (path, _), parts in series.items()]


def _drawing_of(parts: list[tuple[Array, Array]]) -> Callable[[Any], None]:
    values = parts[0][1]
    if is_camera(Leaf(values.dtype, values.shape[1:])):
        return partial(_strip, parts=parts)
    return partial(_lines if values[0].size <= _MOST_LINES else _heat, parts=parts)


def _numeric_leaves(buffer: InfiniteLookbackBuffer) -> list[tuple[Any, Array]]:
    store = buffer._store
    if not isinstance(store, ArrayStore) or not len(buffer):
        return []
    leaves = zip(store.layout.paths, store.leaves(), strict=True)
    return [(path, rows[buffer.lookback :]) for path, rows in leaves if rows.dtype.kind in "biuf" and rows.size]


def _lines(axis: Any, parts: list[tuple[Array, Array]]) -> None:
    """One line per dimension, broken between episodes. Whole numbers are dots: there is nothing between them."""
    width, is_discrete = parts[0][1][0].size, parts[0][1].dtype.kind != "f"
    x = np.concatenate([np.append(x, np.nan) for x, _ in parts])
    y = np.concatenate([np.vstack([values.reshape(len(values), -1), np.full(width, np.nan)]) for _, values in parts])
    axis.plot(
        x,
        y,
        linestyle="" if is_discrete else "-",
        marker="." if is_discrete or len(x) < 300 else "",
        markersize=4,
        linewidth=1,
    )
    _mark_not_finite(axis, parts)
    if is_discrete:
        axis.yaxis.get_major_locator().set_params(integer=True)
    if width > 1:
        axis.legend(
            [str(dimension) for dimension in range(width)],
            fontsize=7,
            ncols=2 if width > 4 else 1,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            frameon=False,
        )


def _heat(axis: Any, parts: list[tuple[Array, Array]]) -> None:
    """A row per dimension. Each observation holds until the next."""
    x, values = np.concatenate([x for x, _ in parts]), np.concatenate([v.reshape(len(v), -1) for _, v in parts])
    mesh = axis.pcolormesh(
        np.append(x, x[-1] + 1) - 0.5, np.arange(values.shape[1] + 1) - 0.5, values.T.astype(float), rasterized=True
    )
    axis.yaxis.get_major_locator().set_params(integer=True)
    axis.figure.colorbar(mesh, cax=axis.inset_axes((1.01, 0, 0.01, 1))).ax.tick_params(labelsize=7)
    _mark_not_finite(axis, parts)


def _mark_not_finite(axis: Any, parts: list[tuple[Array, Array]]) -> None:
    """A red line at each step that has a NaN or an infinity, which would else be a gap that nobody sees."""
    steps = np.concatenate([x[~finite_rows([values])] for x, values in parts])
    if len(steps):
        axis.vlines(steps, 0, 1, transform=axis.get_xaxis_transform(), color="red", linewidth=1)
        axis.set_title("red lines: NaN or infinity", color="red", size=8, loc="left", pad=2)


def _strip(axis: Any, parts: list[tuple[Array, Array]]) -> None:
    frames = [(x, values, index) for xs, values in parts for index, x in enumerate(xs)]
    chosen = spread_over(len(frames), _FRAMES)
    for slot, (x, values, index) in enumerate(frames[number] for number in chosen):
        inset = axis.inset_axes((slot / _FRAMES, 0, 0.96 / _FRAMES, 0.88))
        inset.imshow(as_picture(values[index]))
        inset.set_title(f"step {x}", fontsize=7, pad=2)
        inset.set_axis_off()
    axis.set_yticks([])
    axis.spines["left"].set_visible(False)


def _lanes(axis: Any, pieces: list[_Piece], agents: list[Any]) -> None:
    """When each agent observed."""
    for lane, agent in enumerate(agents):
        x = np.concatenate([np.append(piece.x, np.nan) for piece in pieces if piece.agent == agent])
        axis.plot(x, np.full(len(x), lane), marker="|", linewidth=1)
    named = range(0, len(agents), -(-len(agents) // _MOST_LANES))
    axis.set_yticks(named, [_label(agents[lane]) for lane in named], fontsize=8)
    axis.set_ylim(len(agents) - 0.5, -0.5)


def _label(text: Any) -> str:
    """A user's text for a figure. matplotlib would read what lies between dollars as mathematics."""
    return shortened(printable(str(text)), 30).replace("$", r"\$")
