"""Small files on a shared file system, with no locks, no notifications and no trust in times or sizes.

Any call here can block for ever on a stalled mount, so none belongs in a thread that watches the job.
"""

import contextlib
import errno
import os
from pathlib import Path

_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)


def names_in(folder: Path) -> list[str]:
    """Opening a folder also makes an NFS client drop what it has cached of the names in it, if they have changed."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def read(path: Path) -> bytes | None:
    """Return None for a file that is not there, or was replaced under us."""
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def read_afresh(path: Path) -> bytes | None:
    """An NFS client remembers that a name was missing, or which file it stood for, until its folder is opened."""
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
    return read(path)


def create_file(path: Path, data: bytes, *, private: bool = True) -> None:
    """A private file is its owner's alone from the first moment. Raises FileExistsError."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
        file.write(data)


def replace(path: Path, data: bytes, *, private: bool = True) -> None:
    draft = _write_draft(path, data, private=private)
    try:
        draft.replace(path)
    except OSError:
        remove(draft)
        raise


def create(path: Path, data: bytes) -> bool:
    """Say whether this call made the file. Of several that try, on any hosts, one does."""
    draft = _write_draft(path, data)
    try:
        os.link(draft, path)
    except FileExistsError:
        return draft.stat().st_nlink > 1  # NFS answers so when it has to repeat a request that had worked
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return _create_in_place(path, data)
    finally:
        remove(draft)
    return True


def _create_in_place(path: Path, data: bytes) -> bool:
    try:
        create_file(path, data)
    except FileExistsError:
        return False
    return True


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def make_folder(folder: Path) -> None:
    """Stacks and error messages are for the job's owner alone."""
    if not folder.parent.is_dir():
        make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def _write_draft(path: Path, data: bytes, *, private: bool = True) -> Path:
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")  # pids repeat from host to host
    try:
        try:
            create_file(draft, data, private=private)
        except FileNotFoundError:
            make_folder(path.parent)
            create_file(draft, data, private=private)
    except OSError:
        remove(draft)
        raise
    return draft
