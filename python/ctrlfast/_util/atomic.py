"""Replacing a file in one step, through a hidden draft beside it.

A writer locks its draft for as long as it lives. A draft that nobody has locked was left by a
process that was killed, and the next writer in that folder removes it.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]

_DRAFT = ".ctrlfast-{}.part"


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists and is not a regular file")
    _remove_abandoned(target.parent)
    try:
        draft, held = _new_draft(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.exists():
            shutil.copymode(target, draft)
        # The lock stays with `held`, even if a library closes the file that it is given.
        with open(os.dup(held.fileno()), "r+b") as file:
            yield file
        os.fsync(held.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
        held.close()


def _new_draft(folder: Path) -> tuple[Path, BinaryIO]:
    while True:
        draft = folder / _DRAFT.format(secrets.token_hex(8))
        file = draft.open("x+b")
        # Where the file system has no locks, no other writer can take one to remove the draft.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        # Another writer may have found it in the moment before the lock.
        if draft.exists():
            return draft, file
        file.close()


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(_DRAFT.format("*")):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
