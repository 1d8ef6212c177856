"""Where a model's files come from: a local folder, or one commit of a Hugging Face Hub repository."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from platformdirs import user_cache_path

from seq2onnx.errors import CheckpointError, FolderError, HubError
from seq2onnx.storage.json_files import Json, read_object

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_FILE = re.compile(r".*\.(json|safetensors|bin|model|spm|onnx|onnx_data\w*)|(.*/)?(merges|vocab)\.txt")
_LOOKUP_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Source:
    name: str  # an absolute path, or a Hub id
    revision: str | None = None  # the commit, for a Hub id
    is_local: bool = True
    listing: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def files(self) -> list[str]:
        """File names with forward slashes. A local folder is listed one subfolder deep."""
        return _list_folder(Path(self.name)) if self.is_local else list(self.listing)

    def fetch(self, name: str) -> Path:
        """The file on disk, downloaded if need be. Symbolic links are left unresolved."""
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in name:
            raise HubError(f"{self.name} refers to {name!r}, which is outside it. Use an intact copy.")
        if self.is_local and Path(self.name, name).is_file():
            return Path(self.name, name)
        if name not in self.listing:
            raise HubError(f"{self.name} has no file {name}. Use a complete copy of the model.")
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision, endpoint=_endpoint()))
        except Exception as error:  # The HTTP library, and so the error types, differ between versions.
            raise _explain(error, self.name, self.revision, name) from error

    def fetch_present(self, names: Iterable[str], folder: str = "") -> dict[str, Path]:
        """Those of these files that the folder has."""
        present, paths = set(self.files()), {name: posixpath.join(folder, name) for name in names}
        return {name: self.fetch(path) for name, path in paths.items() if path in present}

    def fetch_folder(self, names: Iterable[str]) -> Path:
        """A folder holding these files as plain files, as ONNX Runtime needs for external data."""
        paths = {name: self.fetch(name) for name in names}
        if not any(path.is_symlink() for path in paths.values()):
            return next((path.parents[name.count("/")] for name, path in paths.items()), Path(self.name))
        folder = cache_folder() / "linked" / self.fingerprint()
        try:
            for name, path in paths.items():
                _link_or_copy(path.resolve(), folder / name)
        except OSError as error:
            raise HubError(
                f"Cannot write to {folder}: {error.strerror}. Set SEQ2ONNX_CACHE to a folder with free space."
            ) from error
        return folder

    def fingerprint(self) -> str:
        """Changes when the model does. Reads no weights."""
        facts: list[object] = [self.name, self.revision]
        if self.is_local:
            for name in filter(_MODEL_FILE.fullmatch, self.files()):
                status = Path(self.name, name).stat()
                facts.append((name, status.st_size, status.st_mtime_ns))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def locate(model: str | Path, revision: str | None = None) -> Source:
    """A local folder, or a Hub repository at its current commit (the cached one when offline)."""
    if local := _locate_folder(model, revision):
        return local
    from huggingface_hub import HfApi

    name = str(model)
    try:
        info = HfApi(_endpoint()).model_info(name, revision=revision, timeout=_LOOKUP_TIMEOUT_SECONDS)
    except Exception as error:  # The HTTP library, and so the error types, differ between versions.
        cached = cached_locate(name, revision)
        if cached and _status(error) != 404:
            return cached
        raise _explain(error, name, revision) from error
    if not _COMMIT.fullmatch(info.sha or ""):
        raise HubError(f"The Hub named no commit for {name}. Check HF_ENDPOINT, or pass a local folder.")
    source = Source(name, info.sha, False, tuple(sorted(file.rfilename for file in info.siblings or [])))
    _remember(source, revision)
    return source


def cached_locate(model: str | Path, revision: str | None = None) -> Source | None:
    """As `locate`, with no network: None for a Hub id that this machine has not seen."""
    if local := _locate_folder(model, revision):
        return local
    name = str(model)
    with contextlib.suppress(FolderError, KeyError, TypeError):
        record = read_object(_record_path(name, revision))
        return Source(name, record["commit"], False, tuple(record["files"]))
    from huggingface_hub import snapshot_download

    try:  # Another tool may have downloaded it.
        snapshot = Path(snapshot_download(name, revision=revision, local_files_only=True))
    except (OSError, ValueError):
        return None
    return Source(name, snapshot.name, False, tuple(_list_folder(snapshot)))


def read_json(source: Source, name: str) -> Json:
    def damaged(_: Path, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{name} in {source.name} cannot be read as JSON ({cause}). Repair it or download it again."
        )

    return read_object(source.fetch(name), damaged)


def cache_folder() -> Path:
    """SEQ2ONNX_CACHE, else the platform's user cache. It may not exist yet."""
    if chosen := os.environ.get("SEQ2ONNX_CACHE"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("seq2onnx", appauthor=False, opinion=False)


def _locate_folder(model: str | Path, revision: str | None) -> Source | None:
    """None when `model` can only be a Hub id."""
    text = str(model)
    if not text.strip():
        raise HubError("The model's name is empty. Pass a Hub id such as google-t5/t5-small, or a folder.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        if revision is not None:
            raise HubError(f"{text} is a local folder, so it has no revision {revision!r}. Leave that out.")
        return Source(str(path.resolve()))
    if os.path.lexists(path):
        raise HubError(f"{text} is a file. Pass the folder that holds the model: {path.absolute().parent}")
    if isinstance(model, str) and _HUB_ID.fullmatch(text):
        return None
    if link := re.match(r"https?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)", text):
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


def _record_path(name: str, revision: str | None) -> Path:
    return cache_folder() / "hub" / name.replace("/", "--") / f"{quote(revision or 'main', safe='')}.json"


def _remember(source: Source, revision: str | None) -> None:
    """Downloads by commit leave no note of which commit a branch meant, and offline use needs one."""
    path = _record_path(source.name, revision)
    with contextlib.suppress(OSError):  # A read-only cache only costs the offline use.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps({"commit": source.revision, "files": source.listing}))
        partial.replace(path)


def _status(error: BaseException) -> int | None:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error.__cause__ else None)


def _explain(error: Exception, name: str, revision: str | None, file: str | None = None) -> HubError:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    subject = f"{file} of {name}" if file else name
    if isinstance(error, errors.GatedRepoError):
        return HubError(f"{name} is gated. Ask for access at https://huggingface.co/{name}, then {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return HubError(f"{name} has no revision {revision!r}. Name one of its branches, tags or commits.")
    if file and _status(error) in (401, 403, 404):
        return HubError(
            f"The Hub would not serve {subject} (HTTP {_status(error)}). If it is private, {log_in}."
        )
    if _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return HubError(
            f"{name} is neither a local folder nor a Hub model that you can access."
            f"{_similar_folder(Path(name))} Check the spelling; for a private model, {log_in}."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return HubError(
            f"Cannot save {subject} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HUB_CACHE to another folder."
        )
    if constants.HF_HUB_OFFLINE:
        return HubError(f"{subject} is not cached, and HF_HUB_OFFLINE is set. Unset it, or pass a folder.")
    reason = f"HTTP {_status(error)}" if _status(error) else type(error).__name__
    return HubError(
        f"{subject} is not on this machine, and the Hub cannot be reached ({reason})."
        f"{_similar_folder(Path(name))} Check the connection and try again, or pass a local folder."
    )
