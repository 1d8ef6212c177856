"""Where a model's files come from: a local folder, or one commit of a Hugging Face Hub repository."""

from __future__ import annotations

import contextlib
import difflib
import functools
import hashlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import ParamSpec, TypeVar

from seq2onnx.errors import CheckpointError, HubError, Seq2OnnxError, notify
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.sources.cache import cache_folder, hold, long_unused, prune
from seq2onnx.sources.commits import remember_commit, seen_commits
from seq2onnx.sources.disks import check_path
from seq2onnx.sources.retries import (
    SERVER_ERRORS,
    TOO_MANY_REQUESTS,
    http_status,
    hub_message,
    library_retries_downloads,
    requested_wait,
    with_retries,
)

P = ParamSpec("P")
T = TypeVar("T")

_HUB_ID = re.compile(r"\A(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_LINK = re.compile(r"\Ahttps?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_FILE = re.compile(
    r"\A(.*\.(json|safetensors|bin|ckpt|model|spm|onnx|onnx_data\w*)|(.*/)?(merges|vocab|dict)\.txt)"
)
_LOOKUP_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Source:
    name: str  # an absolute path, or a Hub id
    revision: str | None = None  # the commit, for a Hub id
    is_local: bool = True
    listing: tuple[str, ...] = field(default=(), repr=False, compare=False)
    branch: str = field(default="main", compare=False)  # or a tag or commit, as the user named it
    outage: str | None = field(default=None, compare=False)  # why the Hub is not asked for files
    subfolder: str = field(default="", compare=False)  # of a Hub repository; file names are relative to it
    variant: str | None = field(default=None, compare=False)  # which of several sets of weights to read

    @property
    def label(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def select(self, subfolder: str | None, variant: str | None) -> Source:
        """The checkpoint that `from_pretrained` reads with these two arguments."""
        chosen, inner = replace(self, variant=variant or None), PurePosixPath(subfolder or "")
        if not inner.parts:
            return chosen
        if not inner.is_absolute() and ".." not in inner.parts:
            if self.is_local and os.path.isdir(path := Path(self.name, inner)):  # noqa: PTH112
                return replace(chosen, name=str(path))
            if any(name.startswith(f"{inner}/") for name in self.listing):
                return replace(chosen, subfolder=str(inner))
        folders = sorted({posixpath.dirname(name) for name in self.files()} - {""})
        remedy = f"It has these: {', '.join(folders)}" if folders else "Leave out --subfolder"
        raise HubError(f"{self.name} has no subfolder {subfolder!r}. {remedy}.")

    def files(self) -> list[str]:
        """File names with forward slashes. A local folder is listed one subfolder deep."""
        if self.is_local:
            return _list_folder(Path(self.name))
        start = posixpath.join(self.subfolder, "")
        return [name.removeprefix(start) for name in self.listing if name.startswith(start)]

    def fetch(self, name: str) -> Path:
        """The file on disk, downloaded if need be. Symbolic links are left unresolved."""
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in name:
            raise HubError(f"{self.name} refers to {name!r}, which is outside it. Use an intact copy.")
        if self.is_local and Path(self.name, name).is_file():
            return Path(self.name, name)
        name = posixpath.join(self.subfolder, name)
        if name not in self.listing:
            raise HubError(f"{self.name} has no file {name}. Use a complete copy of the model.")
        from huggingface_hub import hf_hub_download

        def download() -> str:
            return hf_hub_download(
                self.name,
                name,
                revision=self.revision,
                endpoint=_endpoint(),
                local_files_only=bool(self.outage),
            )

        try:
            return Path(with_retries(download, [] if library_retries_downloads() else [TOO_MANY_REQUESTS]))
        except Exception as error:  # The HTTP library, and so the error types, differ between versions.
            raise _explain(error, self, name) from error

    def fetch_present(self, names: Iterable[str], folder: str = "") -> dict[str, Path]:
        """Those of these files that the folder has."""
        present, paths = set(self.files()), {name: posixpath.join(folder, name) for name in names}
        return {name: self.fetch(path) for name, path in paths.items() if path in present}

    def fetch_folder(self, names: Iterable[str]) -> Path:
        """A folder holding these files as plain files, as ONNX Runtime needs for external data."""
        paths = {name: self.fetch(name) for name in names}
        if not any(path.is_symlink() for path in paths.values()):
            return next((path.parents[name.count("/")] for name, path in paths.items()), Path(self.name))
        model = Source(self.name, self.branch, False).fingerprint()[:12]
        folder = cache_folder() / "linked" / f"{model}-{self.fingerprint()}"
        hold(folder)
        try:
            for name, path in paths.items():
                _link_or_copy(path.resolve(), folder / name)
        except OSError as error:
            raise HubError(
                f"Cannot write to {folder}: {error.strerror}. Set SEQ2ONNX_CACHE to a folder with free space."
            ) from error
        # A hard link keeps its file on the disk after the download has been deleted.
        prune({*folder.parent.glob(f"{model}-*"), *long_unused("linked/*")} - {folder})
        return folder

    def fingerprint(self) -> str:
        """Changes when the model does. Reads no weights."""
        facts: list[object] = [self.name, self.revision]
        if self.is_local:
            for name in filter(_MODEL_FILE.fullmatch, self.files()):
                status = Path(self.name, name).stat()
                facts.append((name, status.st_size, status.st_mtime_ns))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class _UnreachableHubError(HubError):
    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message)
        self.source = source  # with its outage


@dataclass
class _Attempts:
    failed: list[Source] = field(default_factory=list)  # commits with a file that could not be had
    current: list[Source] = field(default_factory=list)  # commits that the Hub has just named


_attempts: ContextVar[_Attempts | None] = ContextVar("attempts", default=None)


def uses_hub(action: Callable[P, T]) -> Callable[P, T]:
    """For an action that locates and reads models, and can be run again until it has read them.

    If a commit's files cannot be had, the action starts again with the commit seen before it, so that no
    model is made of two commits. Once it has worked, Transformers can find its downloads offline.
    """

    @functools.wraps(action)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        outer = _attempts.get()
        attempts = outer or _Attempts()
        token = _attempts.set(attempts)
        try:
            call = functools.partial(action, *arguments, **keywords)
            result = call() if outer else _first_that_works(call, attempts)
        finally:
            _attempts.reset(token)
        while attempts.current:
            _record_branch(attempts.current.pop())
        return result

    return run


def locate(model: str | Path, revision: str | None = None) -> Source:
    """A local folder, or a Hub repository at its current commit (the cached one when offline)."""
    if local := _locate_folder(model, revision):
        return local
    from huggingface_hub import HfApi, constants

    name, branch, attempts = str(model), revision or "main", _attempts.get() or _Attempts()
    failed = [each for each in attempts.failed if (each.name, each.branch) == (name, branch)]
    cached = next((each for each in _cached(name, branch) if each not in failed), None)
    if cached and failed:
        return replace(cached, outage=failed[0].outage)
    try:
        info = with_retries(
            lambda: HfApi(_endpoint()).model_info(name, revision=revision, timeout=_LOOKUP_TIMEOUT_SECONDS),
            () if cached else (TOO_MANY_REQUESTS, *SERVER_ERRORS),
        )
    except Exception as error:  # The HTTP library, and so the error types, differ between versions.
        if not cached or http_status(error) == 404:
            raise _explain(error, Source(name, revision, False, branch=branch)) from error
        if not constants.HF_HUB_OFFLINE and branch != cached.revision:
            notify(f"The Hub cannot be asked about {name} ({_reason(error)}), so the cached copy is used.")
        # A Hub that answers at all may still serve files.
        return cached if http_status(error) else replace(cached, outage=_reason(error))
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise HubError(f"The Hub named no commit for {name}. Check HF_ENDPOINT, or pass a local folder.")
    files = tuple(sorted(file.rfilename for file in info.siblings or []))
    remember_commit(name, branch, info.sha, files)
    attempts.current.append(Source(name, info.sha, False, files, branch))
    return attempts.current[-1]


def cached_locate(model: str | Path, revision: str | None = None) -> Source | None:
    """As `locate`, with no network: None for a Hub id that this machine has not seen."""
    return _locate_folder(model, revision) or next(_cached(str(model), revision or "main"), None)


def read_json(source: Source, name: str) -> Json:
    def damaged(_: Path, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{name} in {source.label} cannot be read as JSON ({cause}). Repair it or download it again."
        )

    return read_object(source.fetch(name), damaged)


def _cached(name: str, branch: str) -> Iterator[Source]:
    """The commits that this machine may have files of, newest first."""
    for commit, files in seen_commits(name, branch).items():
        yield Source(name, commit, False, files, branch)
    from huggingface_hub import snapshot_download

    try:
        # Another tool may have downloaded it. No file is asked for, since it will have taken only some.
        snapshot = Path(snapshot_download(name, revision=branch, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return
    yield Source(name, snapshot.name, False, tuple(_list_folder(snapshot)), branch)


def _first_that_works(action: Callable[[], T], attempts: _Attempts) -> T:
    errors: list[Seq2OnnxError] = []
    while True:
        try:
            return action()
        except Seq2OnnxError as error:
            source = _unreachable_source(error)
            if source is None:
                raise
            errors.append(error)
        is_new = source not in attempts.failed
        attempts.failed.append(source)
        attempts.current.clear()
        earlier = (each for each in _cached(source.name, source.branch) if each not in attempts.failed)
        if not is_new or not (fallback := next(earlier, None)):
            raise errors[0]
        notify(
            f"Commit {source.revision:.8} of {source.name} cannot be downloaded ({source.outage}), so the "
            f"cached commit {fallback.revision:.8} is used if it is whole."
        )


def _unreachable_source(error: BaseException | None) -> Source | None:
    if isinstance(error, _UnreachableHubError):
        return error.source
    return _unreachable_source(error.__cause__) if error else None


def _record_branch(source: Source) -> None:
    """A download by commit leaves no note of its branch in the Hub's cache. One by branch does."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in (name for name in source.listing if name.endswith(".json")):
        if isinstance(path := try_to_load_from_cache(source.name, name, revision=source.revision), str):
            if path != try_to_load_from_cache(source.name, name, revision=source.branch):
                with contextlib.suppress(Exception):  # the model is here, and the next use tries again
                    hf_hub_download(source.name, name, revision=source.branch, endpoint=_endpoint())
            return


def _locate_folder(model: str | Path, revision: str | None) -> Source | None:
    """None when `model` can only be a Hub id."""
    text = str(model)
    if not text.strip():
        raise HubError("The model's name is empty. Pass a Hub id such as google-t5/t5-small, or a folder.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        if revision is not None:
            raise HubError(f"{text} is a local folder, so it has no revision {revision!r}. Leave that out.")
        check_path(path.resolve())
        return Source(str(path.resolve()))
    if os.path.lexists(path):
        raise HubError(f"{text} is a file. Pass the folder that holds the model: {path.absolute().parent}")
    if isinstance(model, str) and _HUB_ID.fullmatch(text):
        return None
    if link := _HUB_LINK.match(text):
        raise HubError(f"{text} is a web address. Pass the model's id: {link[1]}")
    raise HubError(f"There is no folder {text}.{_similar_folder(path)} Pass a model folder or a Hub id.")


def _similar_folder(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        folders = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
        for match in difflib.get_close_matches(path.name, folders, n=1, cutoff=0.7):
            return f" Did you mean {path.parent / match}?"
    return ""


def _list_folder(folder: Path) -> list[str]:
    names = []
    try:
        for entry in folder.iterdir():
            if entry.is_file():
                names.append(entry.name)
            elif not entry.name.startswith("."):
                with contextlib.suppress(OSError):
                    names += [f"{entry.name}/{inner.name}" for inner in entry.iterdir() if inner.is_file()]
    except OSError as error:
        raise HubError(f"Cannot read {folder}: {error.strerror}. Check the path and its access.") from error
    return sorted(names)


def _link_or_copy(original: Path, target: Path) -> None:
    if target.is_file() and target.stat().st_size == original.stat().st_size:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}")
    try:
        try:
            os.link(original, partial)
        except OSError:
            shutil.copyfile(original, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def _reason(error: Exception) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if status := http_status(error):
        return f"HTTP {status}: {message}" if (message := hub_message(error)) else f"HTTP {status}"
    return type(error.__cause__ or error).__name__


def _explain(error: Exception, source: Source, file: str | None = None) -> HubError:
    from huggingface_hub import constants, errors

    name, revision, status = source.name, source.revision, http_status(error)
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    subject = f"{file} of {name}" if file else name
    if isinstance(error, errors.GatedRepoError):
        return HubError(f"{name} is gated. Ask for access at https://huggingface.co/{name}, then {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return HubError(f"{name} has no revision {revision!r}. Name one of its branches, tags or commits.")
    if file and status in (401, 403, 404):
        return HubError(f"The Hub would not serve {subject} ({_reason(error)}). If it is private, {log_in}.")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        answer = f" ({_reason(error)})" if hub_message(error) else ""
        return HubError(
            f"{name} is neither a local folder nor a Hub model that you can access{answer}."
            f"{_similar_folder(Path(name))} Check the spelling; for a private model, {log_in}."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return HubError(
            f"Cannot save {subject} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HUB_CACHE to another folder."
        )
    reason = source.outage or _reason(error)
    if constants.HF_HUB_OFFLINE:
        message = f"{subject} is not cached, and HF_HUB_OFFLINE is set. Unset it, or pass a folder."
    elif status == TOO_MANY_REQUESTS:
        wait = f"{seconds:,} seconds" if (seconds := requested_wait(error)) else "a few minutes"
        message = (
            f"The Hub would not serve {subject}, because it has had too many requests from here ({reason}). "
            f"Wait {wait}, or {log_in} for a higher limit."
        )
    elif status and status not in SERVER_ERRORS:  # such as 402, for a download quota that is spent
        message = f"The Hub would not serve {subject} ({reason}). Try again later, or pass a local folder."
    else:
        message = (
            f"{subject} is not on this machine, and the Hub cannot be reached ({reason})."
            f"{_similar_folder(Path(name))} Check the connection and try again, or pass a local folder."
        )
    return _UnreachableHubError(message, replace(source, outage=reason) if file else None)
