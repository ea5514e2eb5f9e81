"""Where state lives, the one atomic write, and small files on a shared file system. Standard library only.

Nothing here needs locks or notifications, or trusts a file's time or size. Any call can block for ever on a stalled
mount, so none belongs in a thread that watches the job.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)
_NO_SYNC = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)


def state_home() -> Path:
    import platformdirs

    return Path(os.environ.get("STALLWART_HOME") or platformdirs.user_state_dir("stallwart")).absolute()


def names_in(folder: Path) -> list[str]:
    """Opening a directory also makes an NFS client drop what it has cached of the names in it, if they have changed."""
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
    """An NFS client remembers that a name was missing, or which file it stood for, until its directory is opened."""
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
    return read(path)


def create_file(path: Path, data: bytes, *, private: bool = True, durably: bool = False) -> None:
    """A private file is its owner's alone from the first moment. Raises FileExistsError."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
        file.write(data)
        try:
            if durably:
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _NO_SYNC:
                raise


@contextlib.contextmanager
def _draft(path: Path, data: bytes, *, private: bool, durably: bool = False, parents: bool = True) -> Iterator[Path]:
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")  # pids repeat from host to host
    try:
        try:
            create_file(draft, data, private=private, durably=durably)
        except FileNotFoundError:
            if not parents:
                raise
            make_folder(path.parent)
            create_file(draft, data, private=private, durably=durably)
        yield draft
    finally:
        remove(draft)


def replace(path: Path, data: bytes, *, private: bool = True, durably: bool = False, parents: bool = True) -> None:
    """Replace a file so that a reader, a full disk or a kill never leaves half of it.

    With `durably`, the data is on the disk before it has the name. With `parents`, missing directories are made.
    """
    with _draft(path, data, private=private, durably=durably, parents=parents) as draft:
        draft.replace(path)


def write_whole(path: Path, data: bytes, *, durably: bool = False, private: bool = True) -> None:
    """Like `replace`, for a path that the user may have chosen: a link, a device, or a file with its own permissions.

    With `durably`, it also outlasts a machine that freezes or switches off. A job's text must have passed
    `privacy.gate`, as it does in `terminal.console.to_json`.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device such as /dev/stdout must not be replaced
        return
    path = path.resolve()
    with _draft(path, data, private=private or path.exists(), durably=durably, parents=False) as draft:
        _copy_permissions(path, draft)
        draft.replace(path)
    if durably:
        sync(path.parent)


def _copy_permissions(original: Path, draft: Path) -> None:
    with contextlib.suppress(OSError):  # there is no original, or the file system has no permissions
        status = original.stat()
        mode = stat.S_IMODE(status.st_mode)
        if status.st_gid != draft.stat().st_gid:
            try:
                os.chown(draft, -1, status.st_gid)
            except OSError:  # what one group might do is not for another
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        draft.chmod(mode)


def create(path: Path, data: bytes) -> bool:
    """Say whether this call made the file. Of several that try, on any hosts, one does."""
    with _draft(path, data, private=True) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            return draft.stat().st_nlink > 1  # NFS answers so when it has to repeat a request that had worked
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            return _create_in_place(path, data)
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


def sync(path: Path) -> None:
    """Put a file, or the names in a directory, on the disk. Not every file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
