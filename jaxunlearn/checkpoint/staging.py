"""The one way to write files: in a hidden folder first, then to the disk, and only then under their names.

A hidden folder that a killed process leaves is erased by the next writer. Every failure is an OSError, for the caller
to put in its own words.
"""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = ".jaxunlearn-staging-"
_LOCK, _FILES = "lock", "files"


def replace_file(path: Path, content: bytes) -> None:
    """Leave the old file or the new one, whole. A link is followed, and a file that was made private stays so."""
    target = Path(os.path.realpath(path))
    with staged(target.parent) as folder:
        (draft := folder / "draft").write_bytes(content)
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode & 0o777)
        sync(draft)
        draft.replace(target)
    with contextlib.suppress(OSError):  # the file is in place, even if its folder may not be read
        sync(target.parent)


@contextlib.contextmanager
def publish_files(folder: Path, *, last: Sequence[str] = ()) -> Iterator[Path]:
    """An empty draft, whose files replace those of the same names in `folder` if the block ends without an error.

    Args:
        last: Names to move after all others, in this order, so that the final one shows the set to be whole.
    """
    make_folder(folder)
    with staged(folder) as draft:
        yield draft
        sync_all(draft)
        _move_files(draft, folder, last)


@contextlib.contextmanager
def publish_folder(folder: Path, *, last: Sequence[str] = ()) -> Iterator[Path]:
    """As `publish_files`, for a new or empty folder. It raises if anything was put there in the meantime."""
    # A folder that exists is filled and not replaced, since it may be a mount point or someone's working directory.
    exists = folder.exists()
    make_folder(folder.parent)
    with staged(folder if exists else folder.parent) as draft:
        yield draft
        sync_all(draft)
        if not exists:
            draft.rename(folder)
            sync(folder.parent)
        elif list(folder.iterdir()) == [draft.parent]:
            _move_files(draft, folder, last)
        else:
            raise FileExistsError(errno.EEXIST, "Files were put in the folder during the save")


@contextlib.contextmanager
def staged(parent: Path) -> Iterator[Path]:
    """An empty folder under `parent`, which goes when the block ends. It or its files may be moved out before that."""
    erase_abandoned(parent)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        try:
            with contextlib.ExitStack() as held:
                try:
                    # The system releases it however the process ends, which tells a dead writer from a slow one.
                    held.enter_context(FileLock(folder / _LOCK))
                    (folder / _LOCK).stat()
                    (folder / _FILES).mkdir()
                except FileNotFoundError:
                    continue  # Another writer took it for abandoned in the instant before it was locked.
                yield folder / _FILES
                return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def erase_abandoned(parent: Path) -> None:
    """Erase the staging folders in `parent` whose writers are gone. They may hold what has since been forgotten."""
    for folder in filter(is_staging, parent.glob(f"{_PREFIX}*")):
        with contextlib.suppress(Timeout, FileNotFoundError), FileLock(folder / _LOCK, timeout=0):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder / _FILES)
            shutil.rmtree(folder, ignore_errors=True)


def is_staging(path: Path) -> bool:
    """Whether `staged` made it. Another user's does not count, as only they may read it."""
    if not path.name.startswith(_PREFIX) or path.is_symlink():
        return False
    try:
        return {each.name for each in path.iterdir()} <= {_LOCK, _FILES}
    except OSError:
        return False


def make_folder(folder: Path) -> None:
    """Make it and its parents if need be, so that they outlast a power cut."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in created:
        sync(each.parent)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _move_files(draft: Path, folder: Path, last: Sequence[str]) -> None:
    for path in sorted(draft.iterdir(), key=lambda path: last.index(path.name) if path.name in last else -1):
        path.replace(folder / path.name)
    sync(folder)
