"""Pack what a worker on another machine needs, and nothing that should stay on this one."""

import io
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from replaybox._errors import SandboxError
from replaybox._files import disk_errors, shown
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.workers.messages import Briefing, brief, home_of
from replaybox._runs.store import INFO, TRIALS

_MOST_BYTES = 500_000_000
_CASSETTES = ".sandbox/cassettes"
_SECRET_NAME = re.compile(
    r"""
    \.(git|ssh|aws|azure|gnupg|kube|docker|netrc|npmrc|pypirc|pgpass|envrc|git-credentials)
    | (.*\.)?env(\.(?!py$).*)? | id_(rsa|dsa|ecdsa|ed25519).* | kubeconfig | tokens?\.(json|txt|pickle)
    | .*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|tfvars|tfstate)
    | (.*[._-])?(secrets?|credentials?|creds|passwords?|api[_-]?keys?|service[_-]?account)(\..*)?(?<!\.py)
    | (secrets?|credentials?)\.py | client_secret.*\.json
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{20}")
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")


class ProjectArchive(NamedTuple):
    """The project's files as a zip archive, and the briefing that goes with them."""

    archive: bytes
    briefing: Briefing
    """Its paths are relative to the top of the archive."""

    def unpack(self, folder: Path) -> Briefing:
        with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
            for member in archive.infolist():
                Path(archive.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777 | 0o600)
        (folder / "pyproject.toml").touch()  # Marks the project root.
        briefing = self.briefing
        (folder / briefing.working_folder).mkdir(parents=True, exist_ok=True)
        return briefing._replace(
            source=f"{folder}/{briefing.source}" if ".py:" in briefing.source else briefing.source,
            root=str(folder),
            working_folder=str(folder / briefing.working_folder),
            import_path=[str(folder / entry) for entry in briefing.import_path],
            cassettes=str(folder / briefing.cassettes),
        )


def pack(contexts: TaskContexts, tasks: list[str]) -> ProjectArchive:
    """The suite's folder, the project's modules that it has imported, the tasks' files, and these cassettes."""
    suite, briefing = contexts.suite, brief(contexts, tasks)
    root = suite.root.resolve()
    file, variable = home_of(suite)

    def relative(path: str | Path, otherwise: str) -> str:
        return Path(path).relative_to(root).as_posix() if Path(path).is_relative_to(root) else otherwise

    cassettes = relative(contexts.folder.resolve(), _CASSETTES)
    left_out = {*_ignored_by_git(file.parent, root), (root / suite.cassettes / contexts.folder.name).resolve()}
    wanted = {file}
    for source in {file if _is_generated(file.parent) else file.parent, *_imported(root)}:
        wanted.update(path for path in _walk(source, left_out) if _may_travel(path, root))
    wanted.update(_task_files(suite, root))
    members = {relative(path, ""): path for path in sorted(wanted)}
    if contexts.may_simulate:  # Simulators are checked against every task's recordings.
        tasks = [task.id for task in suite.tasks]
    members |= {f"{cassettes}/{path.name}": path for path in map(contexts.path, tasks) if path.exists()}
    members.pop("", None)
    return ProjectArchive(
        _archive(members),
        briefing._replace(
            source=f"{relative(file, '')}:{variable}" if ".py:" in briefing.source else briefing.source,
            working_folder=relative(briefing.working_folder, "."),
            import_path=[found for entry in briefing.import_path if (found := relative(entry, ""))],
            cassettes=cassettes,
        ),
    )


def _archive(members: dict[str, Path]) -> bytes:
    sizes = {path: path.stat().st_size for path in members.values()}
    if sum(sizes.values()) > _MOST_BYTES:
        raise SandboxError(
            f"--dask would send {sum(sizes.values()) / 1e6:,.0f} MB to each worker; the largest file is "
            f"{shown(max(sizes, key=sizes.__getitem__))}. Move the suite to a folder of its own, or have git ignore "
            "what it does not need."
        )
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in members.items():
            with disk_errors("read", path):
                archive.write(path, name)
    return content.getvalue()


def _imported(root: Path) -> Iterator[Path]:
    """The project's own modules, and whole packages, since those may import more of themselves later."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and (path := Path(file)).is_relative_to(root):
            folders = [root / folder for folder in path.relative_to(root).parents[:-1]]
            if not any(map(_is_generated, folders)):
                yield path.parent if path.name == "__init__.py" else path


def _walk(path: Path, left_out: set[Path]) -> Iterator[Path]:
    if path.is_file():
        if path not in left_out:
            yield path
    elif path.is_dir():
        with disk_errors("read", path):
            children = set(path.iterdir()) - left_out
        for child in children:
            is_unwanted_folder = child.is_dir() and (child.is_symlink() or _is_generated(child))
            if not (is_unwanted_folder or child.name.startswith(".") or _SECRET_NAME.fullmatch(child.name)):
                yield from _walk(child, left_out)


def _is_generated(folder: Path) -> bool:
    """Whether it holds installed packages, caches or a stored run."""
    marks = (["pyvenv.cfg"], ["conda-meta"], [INFO, TRIALS])
    return folder.name in _NOT_SOURCE or any(all((folder / name).exists() for name in mark) for mark in marks)


def _may_travel(path: Path, root: Path) -> bool:
    target = path.resolve()
    if not target.is_relative_to(root):
        return False
    if target != path and any(part.startswith(".") for part in target.relative_to(root).parts):
        return False
    return not _is_secret(target)


def _is_secret(path: Path) -> bool:
    if _SECRET_NAME.fullmatch(path.name):
        return True
    with disk_errors("read", path):
        return path.is_file() and path.stat().st_size < 1_000_000 and bool(_PRIVATE_KEY.search(path.read_bytes()))


def _ignored_by_git(folder: Path, root: Path) -> set[Path]:
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    with suppress(OSError):
        listed = subprocess.run(command, cwd=root, capture_output=True).stdout
        return {root / os.fsdecode(name) for name in listed.split(b"\0") if name} - {folder}
    return set()


def _task_files(suite: SuiteDefinition, root: Path) -> Iterator[Path]:
    """The tasks' files. One that cannot be sent is an error, because a trial without it would be another trial."""
    owners: dict[Path, str] = {}
    for task in suite.tasks:
        given = task.files.values() if isinstance(task.files, Mapping) else [task.files]
        if database := task.database or suite.settings.database:
            given = [*given, database.seed]
        owners |= {Path(each).resolve(): task.id for each in given if isinstance(each, os.PathLike)}
    for source, task_id in owners.items():
        if not source.is_relative_to(root):
            continue
        for path in (source, *source.rglob("*")):
            if _is_secret(path) or (path / "pyvenv.cfg").exists():
                raise SandboxError(
                    f"--dask does not send secrets, .git or virtual environments, and the files of task {task_id!r} "
                    f"hold {shown(path)}. Give it as text (files={{name: text}}), or use --workers."
                )
            yield path
