"""Whether a folder is a dataset, and making it one."""

from __future__ import annotations

import errno
import os
from sqlite3 import Connection

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.arrays import FILE_NAME
from lookback.files.dataset.connections import INDEX, JOURNAL, finish, writing
from lookback.files.dataset.fields import Fields, Settings
from lookback.files.dataset.presence import remove_files_of_dead_writers
from lookback.files.paths import exists, files_in
from lookback.files.replacement import sync_folder
from lookback.text import printable

_LONGEST_SQLITE_PATH = 1040 if os.name == "nt" else 512  # Bytes.


def has_own_files(folder: str) -> bool:
    return any(name == INDEX or FILE_NAME.fullmatch(name) for name in os.listdir(folder))


def check_path(folder: str) -> None:
    """Refuse a folder whose index SQLite could not open. Links count as what they lead to."""
    size, most = len(os.fsencode(os.path.realpath(folder))), _LONGEST_SQLITE_PATH - len(f"/{JOURNAL}")
    if size > most:
        problem = f"The path of a dataset is too long: expected at most {most} bytes, as SQLite needs, found {size}"
        raise OSError(errno.ENAMETOOLONG, problem, folder)


def check_exists(folder: str) -> None:
    if not _has_index(folder):
        raise FileNotFoundError(printable(f"{folder} holds no dataset; Dataset(folder, 'a') creates one"))


def make_writable(folder: str, compress: bool) -> None:
    """Create the dataset unless it is there, and clear away what dead writers left. Many may do so at once."""
    if not _has_index(folder):
        os.makedirs(folder, exist_ok=True)
        sync_folder(os.path.dirname(folder))
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "The folder is read-only", folder)

    def create(connection: Connection) -> None:
        if index.summary_in(connection, folder) is None:
            index.create_tables(connection)
            index.set_summary(connection, index.first_summary(Fields([], Settings(compress))))
            finish(connection, folder)
        remove_files_of_dead_writers(folder)

    writing(folder, create, create=True)


def _has_index(folder: str) -> bool:
    """Whether the folder has an index. A folder that has other files and no index is an error."""
    check_path(folder)
    try:
        names = files_in(folder)
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        raise NotADirectoryError(printable(f"expected the folder of a dataset, found a file at {folder}")) from None
    if exists(os.path.join(folder, INDEX)):  # After the listing: a writer creates it before any other file.
        return True
    if names:
        found = f"expected a dataset or an empty folder, found {sorted(names)[:3]}"
        if has_own_files(folder):
            raise CorruptFileError(f"{folder} has lost its {INDEX}: {found}")
        raise CorruptFileError(f"{folder} is no dataset: {found}; lookback.convert makes one from another tool's data")
    return False
