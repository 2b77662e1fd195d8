"""Whether a folder is a dataset, and making it one."""

from __future__ import annotations

import errno
import os
from sqlite3 import Connection

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.arrays import FILE_NAME
from lookback.files.dataset.connections import INDEX, writing
from lookback.files.replacing import sync_folder
from lookback.text import printable


def has_own_files(folder: str) -> bool:
    return any(name == INDEX or FILE_NAME.fullmatch(name) for name in os.listdir(folder))


def check_exists(folder: str) -> None:
    if not _has_index(folder):
        raise FileNotFoundError(printable(f"{folder} holds no dataset; Dataset(folder, 'a') creates one"))


def make_writable(folder: str, compress: bool) -> None:
    """Create the dataset, unless it is there. Many processes may do so at once."""
    if not _has_index(folder):
        os.makedirs(folder, exist_ok=True)
        sync_folder(os.path.dirname(folder))
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "The folder is read-only", folder)

    def create(connection: Connection) -> None:
        if index.summary_in(connection, folder) is None:
            index.create(connection, compress)

    writing(folder, create, create=True)


def _has_index(folder: str) -> bool:
    """A folder that has other files and no index is an error."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        raise NotADirectoryError(printable(f"expected the folder of a dataset, found a file at {folder}")) from None
    if os.path.exists(os.path.join(folder, INDEX)):  # After the listing: a writer creates it before any other file.
        return True
    if names:
        problem = f"has lost its {INDEX}" if has_own_files(folder) else "is no dataset"
        raise CorruptFileError(f"{folder} {problem}: expected a dataset or an empty folder, found {sorted(names)[:3]}")
    return False
