"""Hidden folders for files that are not finished. One that a killed process leaves is erased by the next writer."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = ".jaxunlearn-staging-"
_LOCK, _FILES = "lock", "files"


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
