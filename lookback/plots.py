"""Pictures of episodes, on matplotlib."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lookback.arguments import optional_module
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import AnyEpisodes, episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.structure import place
from lookback.items.values import Array
from lookback.storage.arrays import ArrayStore
from lookback.text import counted, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LEAVES = 4
_MOST_LINES = 8
_MOST_LANES = 8
_MOST_BORDERS = 60
_FRAMES = 8


class _Piece(NamedTuple):
    """One agent's part of one episode, and where on the time axis each of its observations lies."""

    agent: Any
    episode: SingleAgentEpisode
    x: Array


def plot(episodes: AnyEpisodes) -> Figure:
    """A figure of rewards, actions and observations over time, with the episodes side by side.

    Images show as a strip of frames, and each agent has a lane. It needs the `plot` extra, and opens no window: show
    the figure in a notebook, or call its `savefig`.
    """
    found = episode_list(episodes)
    figure_class = optional_module("matplotlib.figure", "matplotlib").Figure
    pieces, borders = _pieces(found)
    agents = list({piece.agent: None for piece in pieces})
    is_multi = any(isinstance(episode, MultiAgentEpisode) for episode in found)
    panels: list[tuple[str, Callable[[Any], None]]] = []
    if is_multi:
        panels.append(("", partial(_lanes, pieces=pieces, agents=agents)))
    for agent in agents[:_MOST_LANES]:
        own = [piece for piece in pieces if piece.agent == agent]
        panels += _panels(own, f"{_label(agent)}\n" if is_multi else "", 1 if len(agents) > 2 else _MOST_LEAVES)
    if not panels:
        raise ValueError(f"expected an episode with an observation to plot, found {len(found)} with none")
    figure = figure_class(figsize=(11, 0.7 + 1.5 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), 1, sharex=True, squeeze=False)[:, 0]
    for axis, (label, draw) in zip(axes, panels, strict=True):
        draw(axis)
        axis.set_ylabel(label, fontsize=9)
        axis.spines[["top", "right"]].set_visible(False)
        for border in borders if len(borders) <= _MOST_BORDERS else ():
            axis.axvline(border, color="0.6", linewidth=0.8, linestyle=":")
    axes[-1].set_xlabel("env step" + (", episodes side by side" if borders else ""))
    axes[-1].xaxis.get_major_locator().set_params(integer=True)
    more = f"; details for {_MOST_LANES} of {len(agents)} agents" if len(agents) > _MOST_LANES else ""
    figure.suptitle(f"{counted(len(found), 'episode')}, {sum(map(len, found))} steps{more}", fontsize=11)
    return figure  # type: ignore[no-any-return]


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


def _panels(pieces: list[_Piece], prefix: str, most: int) -> list[tuple[str, Callable[[Any], None]]]:
    panels = []
    for name, field in (("reward", "rewards"), ("action", "actions"), ("obs", "observations")):
        series: dict[Any, list[tuple[Array, Array]]] = {}
        for piece in pieces:
            for path, values in _numeric_leaves(getattr(piece.episode, field)):
                series.setdefault((path, values.shape[1:]), []).append((piece.x[: len(values)], values))
        for (path, shape), parts in list(series.items())[:most]:
            panels.append((prefix + _label(place(name, path)), partial(_drawing_for(shape), parts=parts)))
    return panels  # type: ignore[return-value]


def _drawing_for(shape: tuple[int, ...]) -> Callable[..., None]:
    if _is_image(shape):
        return _strip
    return _lines if np.prod(shape) <= _MOST_LINES else _heat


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


def _strip(axis: Any, parts: list[tuple[Array, Array]]) -> None:
    frames = [(x, values, index) for xs, values in parts for index, x in enumerate(xs)]
    chosen = np.unique(np.linspace(0, len(frames) - 1, _FRAMES).round().astype(int))
    for slot, (x, values, index) in enumerate(frames[number] for number in chosen):
        inset = axis.inset_axes((slot / _FRAMES, 0, 0.96 / _FRAMES, 0.88))
        inset.imshow(_picture(values[index]), cmap="gray")
        inset.set_title(f"step {x}", fontsize=7, pad=2)
        inset.set_axis_off()
    axis.set_yticks([])
    axis.spines["left"].set_visible(False)


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and sorted(shape)[-2] >= 8


def _picture(frame: Array) -> Array:
    if frame.ndim == 3 and frame.shape[-1] != 3:
        if frame.shape[-1] < frame.shape[0]:
            frame = np.moveaxis(frame, -1, 0)
        frame = np.moveaxis(frame, 0, -1) if len(frame) == 3 else frame[-1]  # Of a stack, the newest.
    if frame.dtype == np.uint8:
        return frame
    frame = np.nan_to_num(frame.astype(float))
    return np.asarray((frame - frame.min()) / (np.ptp(frame) or 1))


def _lanes(axis: Any, pieces: list[_Piece], agents: list[Any]) -> None:
    """When each agent observed."""
    for lane, agent in enumerate(agents):
        x = np.concatenate([np.append(piece.x, np.nan) for piece in pieces if piece.agent == agent])
        axis.plot(x, np.full(len(x), lane), marker="|", linewidth=1)
    named = range(0, len(agents), -(-len(agents) // _MOST_LANES))
    axis.set_yticks(named, [_label(agents[lane]) for lane in named], fontsize=8)
    axis.set_ylim(len(agents) - 0.5, -0.5)


def _label(text: Any) -> str:
    return printable(str(text))[:30].replace("$", r"\$")  # matplotlib reads text between dollars as mathematics.
