"""The layout of a LeRobot folder, in version 2 or 3. It needs pyarrow and PyAV, and not LeRobot."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from glob import escape, glob
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import warn
from lookback.items import dtypes
from lookback.items.values import Array
from lookback.packed.flat import cells
from lookback.packed.flat.columns import Column, Single, Sliced, Table, Unreadable, reading_file
from lookback.packed.flat.groups import natural_order
from lookback.packed.flat.names import nested_by
from lookback.packed.flat.values import rows_from, store_from
from lookback.sources import parquet
from lookback.sources.videos import VideoColumn, VideoFile
from lookback.text import counted, printable

_INFO = os.path.join("meta", "info.json")
_OBSERVATION = "observation."
_NUMBERS = (
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def is_lerobot(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, _INFO))


class _Episode(NamedTuple):
    """Where an episode lies: its file of data, its rows there, and by camera its video and its time in that."""

    data: str
    rows: range
    videos: dict[str, tuple[str, float]]


class LeRobotFolder:
    """The episodes of a folder, as a table each. It warns of those whose files are missing.

    Attributes:
        cameras: The paths of the observations that are video.
        encoded_again: The videos whose packets a dataset cannot keep, as far as `tables` has got.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        with reading_file(os.path.join(folder, _INFO)):
            with open(os.path.join(folder, _INFO), encoding="utf-8-sig") as file:
                self._info = info = json.load(file)
            version, self._fps = str(info["codebase_version"]), float(info["fps"])
            self._features: dict[str, Any] = {name: dict(own) for name, own in info["features"].items()}
            self._videos = [
                name for name, own in self._features.items() if own["dtype"] == "video" and not _is_depth(own)
            ]
        if not version.startswith(("v2", "v3")):
            raise ValueError(printable(f"expected a LeRobot folder of version 2 or 3, found {version} in {folder}"))
        with reading_file(os.path.join(folder, "meta")):
            self._tasks = _tasks_in(folder)
            listed = self._listed_in_version_2() if version.startswith("v2") else self._listed_in_version_3()
        self._episodes = self._with_all_files(listed)
        self.cameras = tuple(
            f"obs.{name.removeprefix(_OBSERVATION)}" for name in self._videos if name.startswith(_OBSERVATION)
        )
        self.encoded_again: dict[str, None] = {}
        self._video_file = lru_cache(2 * len(self._videos) + 1)(VideoFile)

    def tables(self) -> Iterator[Table]:
        with ExitStack() as stack:
            path, columns = "", {}
            for number, episode in self._episodes.items():
                if episode.data != path:
                    stack.close()
                    path = episode.data
                    columns = parquet.columns_of(stack.enter_context(parquet.opened_file(path)), path)
                yield self._table(number, episode, columns)

    def _table(self, number: int, episode: _Episode, stored: dict[Any, Column]) -> Table:
        columns: dict[Any, Column] = {
            name: _Feature(own, name, episode.rows, self._features.get(name)) for name, own in stored.items()
        }
        for name, (path, start) in episode.videos.items():
            file = self._video_file(path)
            columns[name] = VideoColumn(file, start, len(episode.rows), self._fps)
            self.encoded_again |= {path: None} if file.packets is None else {}
        unread = {
            name: Unreadable("is no RGB video")
            for name, own in self._features.items()
            if name not in columns and own["dtype"] == "video"
        }
        parts = {
            tuple(name.split(".")[1:]): columns.pop(name) for name in list(columns) if name.startswith(_OBSERVATION)
        }
        columns = ({"observation": nested_by(parts)} if parts else {}) | columns | unread
        if "task_index" in columns and self._tasks:
            indices = store_from(columns["task_index"].rows(0, len(episode.rows)), None, "task_index").leaves()[0]
            columns["labels.task"] = tasks = Sliced(
                [self._tasks.get(index) for index in indices.ravel().tolist()], len(indices)
            )
            tasks.is_text = True
        columns["labels.fps"] = Single(lambda: self._info["fps"])
        return Table(columns, f"{self._folder}, episode {number}", is_episode=True)

    def _listed_in_version_2(self) -> dict[int, dict[str, tuple[str, float]]]:
        """By the number of each episode that the folder lists, its videos."""
        numbers = [
            int(own["episode_index"]) for own in _json_lines(os.path.join(self._folder, "meta", "episodes.jsonl"))
        ]
        size = int(self._info.get("chunks_size", 1000))
        return {
            number: {
                key: (self._video_path(key, episode_chunk=number // size, episode_index=number), 0.0)
                for key in self._videos
            }
            for number in numbers or range(int(self._info.get("total_episodes", 0)))
        }

    def _listed_in_version_3(self) -> dict[int, dict[str, tuple[str, float]]]:
        def video_in(row: dict[str, Any], key: str) -> tuple[str, float]:
            place = {name: int(row[f"videos/{key}/{name}"]) for name in ("chunk_index", "file_index")}
            return self._video_path(key, **place), float(row[f"videos/{key}/from_timestamp"])

        listed = {}
        for path in _parquet_files(self._folder, "meta", "episodes"):
            with parquet.opened_file(path) as file:
                names = [
                    name for name in file.schema_arrow.names if name == "episode_index" or name.startswith("videos/")
                ]
                for row in file.read(names).to_pylist():
                    listed[int(row["episode_index"])] = {key: video_in(row, key) for key in self._videos}
        return listed

    def _video_path(self, key: str, **place: int) -> str:
        """The path of a camera's video, which must lie within the folder, whatever `info.json` says."""
        path = os.path.normpath(self._info["video_path"].format(video_key=key, **place))
        if os.path.isabs(path) or path.split(os.sep)[0] == os.pardir:
            raise ValueError(f"expected videos within the folder, found {path}")
        return os.path.join(self._folder, path)

    def _with_all_files(self, listed: dict[int, dict[str, tuple[str, float]]]) -> dict[int, _Episode]:
        found, unlisted = {}, set()
        for path in _parquet_files(self._folder, "data"):
            with parquet.opened_file(path) as file, reading_file(path):
                numbers = np.asarray(file.read(["episode_index"])[0].to_pylist(), np.int64).ravel()
            bounds = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
            for start, stop in pairwise(bounds):
                number = int(numbers[start])
                if number in found:
                    raise ValueError(
                        printable(f"expected each episode's rows together, found episode {number} again in {path}")
                    )
                found[number] = _Episode(path, range(start, stop), listed.get(number, {}))
                unlisted |= {number} if self._videos and number not in listed else set()
        whole = {
            number: own
            for number, own in sorted(found.items())
            if number not in unlisted and all(os.path.exists(path) for path, _ in own.videos.values())
        }
        if not whole:
            raise ValueError(printable(f"expected episodes in {self._folder}, found none with all its files"))
        if absent := sorted({*listed, *found} - whole.keys()):
            named = ", ".join(map(str, absent[:5])) + (", ..." if absent[5:] else "")
            warn(
                f"{self._folder} lacks files of {counted(len(absent), 'episode')} ({named}); "
                f"the other {len(whole):,} are read"
            )
        return whole


class _Feature(Column):
    """Some rows of a column, in the dtype and shape that `info.json` gives it."""

    def __init__(self, column: Column, name: str, rows: range, feature: dict[str, Any] | None) -> None:
        self.size = len(rows)
        self._column, self._name, self._first = column, name, rows.start
        self._dtype: Any
        self._shape: tuple[int, ...]
        self._dtype, self._shape = (
            (None, ()) if feature is None else (feature["dtype"], tuple(feature.get("shape", ())))
        )
        self.is_text = self._dtype == "string"
        self.is_typed = column.is_typed or self._dtype in ("image", *_NUMBERS)
        self.may_be_text = not self.is_typed

    def rows(self, start: int, stop: int) -> Any:
        values = self._column.rows(self._first + start, self._first + stop)
        if self._dtype not in ("image", *_NUMBERS):
            return values
        with rows_from(start):
            leaf = cells.interpreted(store_from(values, None, self._name).leaves()[0], self._name)
        return self._as_image(leaf) if self._dtype == "image" else self._as_numbers(leaf)

    def _as_image(self, leaf: Array) -> Array:
        if leaf.dtype.kind == "O":
            raise ValueError(printable(f"{self._name}: expected images within the Parquet files, found none"))
        return leaf[..., None].repeat(3 if 3 in self._shape else 1, -1) if leaf.ndim == 3 else leaf

    def _as_numbers(self, leaf: Array) -> Array:
        """A leaf in its declared dtype and shape. Only observations and actions keep the shape (1,) of one number."""
        keeps_axis = self._shape != (1,) or self._name.startswith((_OBSERVATION, "action"))
        if leaf.dtype.kind == "O" or leaf.size != len(leaf) * int(np.prod(self._shape)):
            raise ValueError(
                printable(f"{self._name}: expected shape {self._shape}, as info.json says; found {leaf.shape[1:]}")
            )
        if not dtypes.holds(np.dtype(self._dtype), leaf):
            found = dtypes.first_not_held(np.dtype(self._dtype), leaf)
            raise ValueError(printable(f"{self._name}: expected {self._dtype}, as info.json says; found {found}"))
        return leaf.astype(self._dtype, copy=False).reshape(len(leaf), *(self._shape if keeps_axis else ()))


def _is_depth(feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("video.is_depth_map") or info.get("is_depth_map"))


def _tasks_in(folder: str) -> dict[int, str]:
    """The text of each task, by its index. Version 3 has it as the index of a pandas frame, which may have no name."""
    path = os.path.join(folder, "meta", "tasks.parquet")
    if not os.path.exists(path):
        return {int(own["task_index"]): own["task"] for own in _json_lines(os.path.join(folder, "meta", "tasks.jsonl"))}
    with parquet.opened_file(path) as file:
        table = file.read().to_pydict()
    texts = table["task"] if "task" in table else table["__index_level_0__"]
    return dict(zip(map(int, table["task_index"]), texts, strict=True))


def _json_lines(path: str) -> list[Any]:
    if not os.path.exists(path):
        return []
    with open(path, encoding="utf-8-sig") as file:
        return [json.loads(line) for line in file if line.strip()]


def _parquet_files(folder: str, *within: str) -> list[str]:
    return sorted(glob(os.path.join(escape(folder), *within, "**", "*.parquet"), recursive=True), key=natural_order)
