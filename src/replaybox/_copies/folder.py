"""Give a trial its own copy of `Task.files`, and read back what the agent left there.

Reading SQLite databases is in `databases`.
"""

import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from replaybox._copies import databases
from replaybox._copies.databases import Tables
from replaybox._errors import SandboxError
from replaybox._files import disk_errors

Files = str | os.PathLike[str] | Mapping[str, str | bytes | Path] | None
Capture = tuple[dict[str, str | bytes], Tables]

_STAND_IN = "<trial.dir>"
_SMALL_FILE = 64 * 1024


def check_files(files: object) -> None:
    """Raise a SandboxError unless `files` can be copied into a trial's folder without reaching outside it."""
    for _ in _sources(files):
        pass


def _sources(files: object) -> Iterator[tuple[str, str | bytes | Path]]:
    """Each relative name to create, with its content or the file, link or folder to copy."""
    if isinstance(files, str | os.PathLike):
        if not Path(files).is_dir():
            raise SandboxError(
                f"files={os.fspath(files)!r} is not a folder (looked for {Path(files).absolute()}). "
                "Give a folder, or a mapping such as {'notes.txt': 'text'}."
            )
        yield from _tree(Path(files), "")
    elif isinstance(files, Mapping):
        for name, source in _by_checked_name(files).items():
            if isinstance(source, str | bytes):
                yield name, source
            elif not isinstance(source, os.PathLike):
                raise SandboxError(f"files[{name!r}] is {type(source).__name__}. Give str, bytes or a Path to copy.")
            elif Path(source).is_file() or Path(source).is_dir():
                yield name, Path(source).resolve()
                yield from _tree(Path(source), f"{name}/")
            else:
                raise SandboxError(f"files[{name!r}]: there is no file or folder {Path(source).absolute()} to copy.")
    elif files is not None:
        raise SandboxError(f"files is {type(files).__name__}. Give a folder, or a mapping of names to contents.")


def _by_checked_name(files: Mapping[Any, object]) -> dict[str, object]:
    checked: dict[str, object] = {}
    for key, source in files.items():
        # Windows' rules are the stricter, and a suite should mean the same everywhere.
        strict = PureWindowsPath(key if isinstance(key, str | PurePath) else "")
        if strict.anchor or not strict.parts or ".." in strict.parts or "\0" in str(strict):
            raise SandboxError(f"files: {key!r} is not a name inside the trial's folder. Use one like 'data/a.csv'.")
        if strict.as_posix() in checked:
            raise SandboxError(f"files names {strict.as_posix()!r} twice. Keep one.")
        checked[strict.as_posix()] = source
    for name in checked:
        for parent in map(str, PurePosixPath(name).parents):
            if parent in checked:
                raise SandboxError(f"files: {name!r} lies inside {parent!r}, which is also given. Rename or drop one.")
    return checked


def _tree(root: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    if not root.is_dir():
        return
    for name, entry in _walk(root):
        if entry.is_symlink() and not Path(os.path.realpath(entry)).is_relative_to(root.resolve()):
            raise SandboxError(
                f"files: {entry.path} links to outside {root}, where trials would share it. Put a copy in its place."
            )
        yield prefix + name, Path(entry)


def _walk(folder: str | Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything below `folder` by relative name, in order, never following a link."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except FileNotFoundError, NotADirectoryError:  # The agent may delete anything, the folder itself included.
        return
    for entry in entries:
        yield prefix + entry.name, entry
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, f"{prefix}{entry.name}/")


def _copy_in(source: str | bytes | Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(source, Path):
        target.write_bytes(source.encode() if isinstance(source, str) else source)
    elif source.is_symlink():
        target.symlink_to(os.path.relpath(os.path.realpath(source), source.parent.resolve()))
    elif source.is_dir():
        target.mkdir(exist_ok=True)
    elif source.is_file():
        shutil.copyfile(source, target)
        target.chmod(source.stat().st_mode | stat.S_IWUSR)
        log = Path(f"{source}-wal")
        if log.is_file():  # It holds a database's latest commits.
            shutil.copyfile(log, f"{target}-wal")


def _read(root: Path) -> Capture:
    files: dict[str, str | bytes] = {}
    found: dict[str, Tables] = {}
    for name, entry in _walk(root):
        if databases.owner(name) in found:
            continue
        if entry.is_symlink():
            files[name] = f"<link to {Path(entry).readlink().as_posix()}>"
        elif entry.is_file():
            content = Path(entry).read_bytes()
            tables = databases.read_tables(Path(entry)) if content.startswith(databases.HEADER) else None
            if tables is None:
                files[name] = _text_if_possible(content)
            else:
                found[name] = tables
    return files, databases.merge(found)


def _text_if_possible(content: bytes) -> str | bytes:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content


def digest_of_path(path: Path) -> str | None:
    """A digest of the file, or of everything in the folder. None if there is nothing there."""
    if path.is_dir():
        content = repr(_read(path)).encode()
    elif path.is_file():
        content = path.read_bytes()
        # The same rows make different bytes under another version of SQLite, and may still be in its log.
        if content.startswith(databases.HEADER) and (tables := databases.read_tables(path)) is not None:
            content = repr(tables).encode()
    else:
        return None
    return sha256(content).hexdigest()[:32]


class TrialFolder:
    """A temporary copy of a task's files, made only if the trial asks for it."""

    __slots__ = ("_files", "_initial", "_initial_signatures", "_lock", "_path", "_removed", "created")

    def __init__(self, files: Files) -> None:
        self._files = files
        self._path: Path | None = None
        self.created = False
        self._initial: Capture | None = None
        self._lock = threading.Lock()
        self._removed = False

    @property
    def path(self) -> Path:
        with self._lock:  # Parallel tools may be the first to ask.
            if self._path is None:
                if self._removed:
                    raise SandboxError("trial.dir is gone, because the trial is over. Read outcome.files instead.")
                self._path, self.created = self._create(), True
            return self._path

    def _create(self) -> Path:
        with disk_errors("create", Path("trial.dir")):
            root = Path(tempfile.mkdtemp(prefix="replaybox-")).resolve()
        try:
            for name, source in _sources(self._files):
                _copy_in(source, root / name)
            self._initial = _read(root)
            self._initial_signatures = _signatures(root)
        except BaseException as error:
            _delete(root)
            if isinstance(error, OSError):
                raise SandboxError(f"Cannot copy the task's files: {error}. Check the task's `files`.") from error
            raise
        return root

    def initial(self) -> Capture:
        """The files and tables that the trial started with. Still there after `remove`."""
        if self._files is None:
            return {}, {}
        with self._lock:
            if self._initial is None:
                _delete(self._create())
            assert self._initial is not None
            return self._initial

    def capture(self) -> Capture:
        """The files (text where they are UTF-8) by relative name, and the rows of every SQLite table, as they are."""
        if self._path is None:
            files, tables = self.initial()
            return dict(files), {name: [dict(row) for row in rows] for name, rows in tables.items()}
        return _read(self._path)

    def fingerprint(self) -> frozenset[tuple[object, ...]]:
        """A value that differs after any change to the folder. Merely creating the copy is no change."""
        if self._path is None:
            return frozenset()
        return _signatures(self._path) ^ self._initial_signatures

    def digest(self) -> str:
        """Stands for the folder's content on any machine."""
        return digest_of_path(self.path) or "gone"

    def portable(self, value: Any) -> Any:
        """`value`, with each path under the folder replaced by its relative name and a digest of its content."""
        if self._path is None:
            return value
        if isinstance(value, str | PurePath):
            return self._portable_path(value, self._path)
        if type(value) in (dict, frozendict):
            return type(value)({self.portable(key): self.portable(item) for key, item in value.items()})
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self.portable(item) for item in value)
        return value

    @staticmethod
    def _portable_path(value: str | PurePath, root: Path) -> str | PurePath:
        if not str(value).startswith(str(root)):
            return value
        path = Path(os.path.normpath(value))
        if not path.is_relative_to(root):
            return value
        try:
            digest = digest_of_path(path)
        except OSError, ValueError:  # Text that only begins with the path, such as a long command.
            digest = None
        return PurePosixPath(_STAND_IN, *path.relative_to(root).parts).as_posix() + (f"#{digest}" if digest else "")

    def remove(self) -> None:
        with self._lock:
            self._removed = True
            if self._path is not None:
                _delete(self._path)


def _signatures(root: Path) -> frozenset[tuple[object, ...]]:
    """A signature of each file and folder, which is cheaper to take than a digest."""
    signatures: set[tuple[object, ...]] = set()
    for name, entry in _walk(root):
        try:
            status = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(status.st_mode):
            signatures.add((name,))
        # Merely reading a database makes its index and an empty log.
        elif not name.endswith("-shm") and (status.st_size or not databases.owner(name)):
            # File times move in steps of milliseconds, so a quick rewrite of a small file shows only in its content.
            small = stat.S_ISREG(status.st_mode) and status.st_size <= _SMALL_FILE
            signatures.add((name, status.st_size, status.st_mtime_ns, small and hash(Path(entry).read_bytes())))
    return frozenset(signatures)


def _delete(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if root.is_dir() and not root.is_symlink():  # The agent made part of it read-only.
        root.chmod(stat.S_IRWXU)
        for _, entry in _walk(root):
            if not entry.is_symlink():
                Path(entry).chmod(stat.S_IRWXU)
        shutil.rmtree(root, ignore_errors=True)
