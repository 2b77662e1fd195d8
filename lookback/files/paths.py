"""Asking what lies at a path. Unlike `os.path`, these functions let the error of a signal handler through."""

from __future__ import annotations

import os
import stat

from lookback.signals import raise_if_from_handler


def exists(path: str) -> bool:
    return _mode_of(path) is not None


def is_folder(path: str) -> bool:
    mode = _mode_of(path)
    return mode is not None and stat.S_ISDIR(mode)


def _mode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_mode
    except (OSError, ValueError) as error:
        raise_if_from_handler(error)
        return None


_SYSTEMS_OWN = ("desktop.ini", "thumbs.db", "lost+found", "@eadir")


def files_in(folder: str) -> list[str]:
    """The names in a folder, less those that a system or a file browser puts into any, such as `.DS_Store`."""
    return [name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _SYSTEMS_OWN]
