"""Finds and fetches a model's files, in a local folder or at one commit of a Hugging Face Hub repository."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from seq2onnx.errors import CheckpointError, FolderError, HubError, notify
from seq2onnx.formats.json_files import Json, read_object, write_json
from seq2onnx.formats.manifest import MANIFEST_NAME, Manifest
from seq2onnx.sources.archive import Archive, is_archive
from seq2onnx.sources.cache import cache_folder, hold, long_unused, prune
from seq2onnx.sources.disks import check_path, suggest_folder
from seq2onnx.sources.refusals import SERVER_ERRORS, TOO_MANY_REQUESTS, Refusal, with_retries

_HUB_ID = re.compile(r"\A(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_LINK = re.compile(r"\Ahttps?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_FILE = re.compile(
    r"\A(.*\.(json|safetensors|bin|ckpt|model|spm|onnx|onnx_data\w*)|(.*/)?(merges|vocab|dict)\.txt)"
)
_LOOKUP_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Source:
    """The files of one model: a local folder, an Argos package's file, or one commit of a Hub repository."""

    name: str  # an absolute path, or a Hub id
    revision: str | None = None  # the commit, for a Hub id
    is_local: bool = True
    listing: tuple[str, ...] = field(default=(), repr=False, compare=False)
    branch: str = field(default="main", compare=False)  # or a tag or commit, as the user named it
    outage: str | None = field(default=None, compare=False)  # why the Hub is not asked for files
    subfolder: str = field(default="", compare=False)  # of a Hub repository; file names are relative to it
    variant: str | None = field(default=None, compare=False)  # which of several sets of weights to read
    archive: Archive | None = field(default=None, repr=False, compare=False)  # where `name` is a file

    @property
    def label(self) -> str:
        """Return the model's name with its subfolder, for use in a message."""
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def select(self, subfolder: str | None, variant: str | None) -> Source:
        """Return the checkpoint that `from_pretrained` reads with this subfolder and variant."""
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
        """List the model's file names, with forward slashes. A local folder is listed one subfolder deep."""
        if self.archive:
            return list(self.archive.members)
        if self.is_local:
            return _list_folder(Path(self.name))
        start = posixpath.join(self.subfolder, "")
        return [name.removeprefix(start) for name in self.listing if name.startswith(start)]

    def fetch(self, name: str) -> Path:
        """Return the local path of a model's file, downloading it if need be. Links are left unresolved."""
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in name:
            raise HubError(f"{self.name} refers to {name!r}, which is outside it. Use an intact copy.")
        if self.archive and name in self.archive.members:
            return self.archive.unpack(name)
        if self.is_local and Path(self.name, name).is_file():
            return Path(self.name, name)
        name = posixpath.join(self.subfolder, name)
        if name not in self.listing:
            raise HubError(f"{self.name} has no file {name}. Use a complete copy of the model.")
        return self._download(name)

    def manifest(self) -> Manifest:
        """Read the manifest of a source that is one of our exports."""
        return Manifest.read(self.fetch(MANIFEST_NAME).parent)

    def fetch_present(self, names: Iterable[str], folder: str = "") -> dict[str, Path]:
        """Fetch those of the named files that a folder of the model has, and return their paths by name."""
        present, paths = set(self.files()), {name: posixpath.join(folder, name) for name in names}
        return {name: self.fetch(path) for name, path in paths.items() if path in present}

    def fetch_folder(self, names: Iterable[str]) -> Path:
        """Return a folder that holds the named files. None is a symbolic link, which ONNX Runtime refuses."""
        paths = {name: self.fetch(name) for name in names}
        if not any(path.is_symlink() for path in paths.values()):
            roots = [path.parents[name.count("/")] for name, path in paths.items()]
            return roots[0] if roots else Path(self.name)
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
        """Return a digest that changes when the model does. No weights are read for it."""
        facts: list[object] = [self.name, self.revision]
        if self.is_local:
            for name in [""] if self.archive else filter(_MODEL_FILE.fullmatch, self.files()):
                status = Path(self.name, name).stat()
                facts.append((name, status.st_size, status.st_mtime_ns))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache, utils

        download = partial(
            hf_hub_download, self.name, name, endpoint=_endpoint(), local_files_only=bool(self.outage)
        )
        # Newer versions of the library wait out a rate limit themselves. Older ones give up at once.
        retried = [] if hasattr(utils, "parse_ratelimit_headers") else [TOO_MANY_REQUESTS]
        try:
            path = with_retries(partial(download, revision=self.revision), retried)
        except Exception as error:
            raise Refusal(error).explain(self.name, self.revision, name, self.outage) from error
        # Transformers finds a download offline through its branch, which only a download by branch records.
        cached = partial(try_to_load_from_cache, self.name, name)
        if name.endswith(".json") and cached(revision=self.branch) != cached(revision=self.revision):
            with suppress(Exception):  # the file is here, and the next use tries again
                download(revision=self.branch)
        return Path(path)


def locate(model: str | Path, revision: str | None = None) -> Source:
    """Find a local folder, or a Hub repository at its current commit. Offline, the cached commit is used."""
    if local := _locate_folder(model, revision):
        return local
    from huggingface_hub import HfApi, constants

    name, branch, cached = str(model), revision or "main", cached_locate(str(model), revision)
    look_up = partial(HfApi(_endpoint()).model_info, name, revision=revision, timeout=_LOOKUP_TIMEOUT_SECONDS)
    try:
        # The library never repeats a look-up, and a cached copy is better than a wait.
        info = with_retries(look_up, () if cached else (TOO_MANY_REQUESTS, *SERVER_ERRORS))
    except Exception as error:
        refusal = Refusal(error)
        if not cached or refusal.status == 404:
            raise refusal.explain(name, revision) from error
        if not constants.HF_HUB_OFFLINE and branch != cached.revision:
            notify(f"The Hub cannot be asked about {name} ({refusal.reason}), so the cached copy is used.")
        # A Hub that answers at all may still serve files.
        return cached if refusal.status else replace(cached, outage=refusal.reason)
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise HubError(f"The Hub named no commit for {name}. Check HF_ENDPOINT, or pass a local folder.")
    files = tuple(sorted(file.rfilename for file in info.siblings or []))
    with suppress(OSError):  # A read-only cache only costs the offline use.
        path = _last_answer_path(name, branch)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"commit": info.sha, "files": files})
    return Source(name, info.sha, False, files, branch)


def cached_locate(name: str, revision: str | None = None) -> Source | None:
    """Find a Hub repository without the network, at the commit where this machine last saw it, if any."""
    branch = revision or "main"
    # The library's cache cannot say which files a commit has, and a cached export outlives its download.
    with suppress(FolderError, KeyError, TypeError):
        answer = read_object(_last_answer_path(name, branch))
        return Source(name, answer["commit"], False, tuple(answer["files"]), branch)
    from huggingface_hub import snapshot_download

    try:
        # Another tool may have downloaded it. No file is asked for, since it will have taken only some.
        snapshot = Path(snapshot_download(name, revision=branch, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return None
    return Source(name, snapshot.name, False, tuple(_list_folder(snapshot)), branch)


def read_json(source: Source, name: str) -> Json:
    """Read the JSON object in one of a checkpoint's files."""

    def damaged(_: Path, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{name} in {source.label} cannot be read as JSON ({cause}). Repair it or download it again."
        )

    return read_object(source.fetch(name), damaged)


def _last_answer_path(name: str, branch: str) -> Path:
    return cache_folder() / "hub" / name.replace("/", "--") / f"{quote(branch, safe='')}.json"


def _locate_folder(model: str | Path, revision: str | None) -> Source | None:
    """Find the local folder or package that a name means, or return None if it can only be a Hub id."""
    text = str(model)
    if not text.strip():
        raise HubError("The model's name is empty. Pass a Hub id such as google-t5/t5-small, or a folder.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises on an overlong name)
    if is_folder or is_archive(path):
        if not os.path.exists(path):  # noqa: PTH110
            raise HubError(f"There is no file {text}. Check the path.")
        if revision is not None:
            kind = "folder" if is_folder else "file"
            raise HubError(f"{text} is a local {kind}, so it has no revision {revision!r}. Leave that out.")
        check_path(path.resolve())
        return Source(str(path.resolve()), archive=None if is_folder else Archive(path.resolve()))
    if os.path.lexists(path):
        raise HubError(f"{text} is a file. Pass the folder that holds the model: {path.absolute().parent}")
    if isinstance(model, str) and _HUB_ID.fullmatch(text):
        return None
    if link := _HUB_LINK.match(text):
        raise HubError(f"{text} is a web address. Pass the model's id: {link[1]}")
    raise HubError(f"There is no folder {text}.{suggest_folder(path)} Pass a model folder or a Hub id.")


def _list_folder(folder: Path) -> list[str]:
    names = []
    try:
        for entry in folder.iterdir():
            if entry.is_file():
                names.append(entry.name)
            elif not entry.name.startswith("."):
                with suppress(OSError):
                    names += [f"{entry.name}/{inner.name}" for inner in entry.iterdir() if inner.is_file()]
    except OSError as error:
        raise HubError(f"Cannot read {folder}: {error.strerror}. Check the path and its access.") from error
    return sorted(names)


def _link_or_copy(original: Path, target: Path) -> None:
    if target.is_file() and target.stat().st_size == original.stat().st_size:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{uuid.uuid4().hex}")
    try:
        try:
            os.link(original, unfinished)
        except OSError:
            shutil.copyfile(original, unfinished)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
