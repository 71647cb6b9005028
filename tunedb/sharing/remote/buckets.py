"""A store on S3, GCS, the Hugging Face Hub, or anything else that fsspec reaches."""

import random
import shlex
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import fsspec

from ...core.errors import TunedbError, UsageError
from ...core.urls import scheme_of, shown
from .place import Span, broken_off, explained, status_of

# On these a write is all or nothing, and the package finds the credentials by itself.
PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
COMMIT_ATTEMPTS = 12


class Bucket:
    def __init__(self, url: str) -> None:
        scheme, self.shown = scheme_of(url) or "", shown(url)
        package = PACKAGES.get(scheme)
        self.advice = f"Check that it exists, the network, and the credentials that {package or 'fsspec'} finds"
        self._is_atomic = package is not None
        if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise UsageError(f"{self.shown} is no kind of store; give a folder, or a URL of s3, gs, hf or https")
        if package and self.shown.partition(":")[2] != url.partition(":")[2]:
            raise UsageError(f"give {self.shown} with no user, password or query. {package} finds its own credentials")
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            way_out = f"Run `pip install {shlex.quote(package)}`" if package else error
            raise TunedbError(f"{self.shown} needs a package that is not installed. {way_out}") from None
        with explained(self, "reach"):
            self._fs, root = fsspec.url_to_fs(f"{scheme}:{url.partition(':')[2]}", skip_instance_cache=True)
        self._root = root.rstrip("/")

    def files(self) -> dict[str, int]:
        """`find` would pass over a folder that it cannot list."""
        self._fs.invalidate_cache()
        found = self._sizes(self._root)
        for folder in [name for name in found if name.endswith("/")]:
            del found[folder]
            with suppress(FileNotFoundError):
                found |= {folder + name: size for name, size in self._sizes(f"{self._root}/{folder[:-1]}").items()}
        return found

    def read(self, name: str, spans: Sequence[Span]) -> list[bytes]:
        path = f"{self._root}/{name}"
        options = {} if self._fs.async_impl else {"cache_type": "none"}
        pieces = []
        for start, end in spans:
            piece = self._fs.cat_file(path, start=start, end=end, **options)
            reached = start + len(piece)
            if reached < end and reached < self._fs.size(path):  # no library notices if the answer gave no length
                raise broken_off(self, name)
            pieces.append(piece)
        return pieces

    def write(self, name: str, content: bytes) -> None:
        path = f"{self._root}/{name}"
        if self._is_atomic:
            self._fs.pipe_file(path, content)
            return
        folder = path.rpartition("/")[0]
        draft = f"{folder}/.{uuid.uuid4().hex}"
        self._fs.makedirs(folder, exist_ok=True)
        self._fs.pipe_file(draft, content)
        self._fs.mv(draft, path)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._fs.rm_file(f"{self._root}/{name}")

    def is_protected(self, name: str) -> bool:
        return False

    def _sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for entry in self._fs.ls(folder, detail=True):
            path = entry["name"].rstrip("/")
            name = path.rpartition("/")[2]
            if path != folder and not name.startswith("."):  # a console marks a folder with an empty object
                found[f"{name}/" if entry["type"] == "directory" else name] = entry.get("size") or 0
        return found


class HubRepository(Bucket):
    """Each change is a commit. The Hub turns down one that another has overtaken, and allows few in an hour."""

    def read(self, name: str, spans: Sequence[Span]) -> list[bytes]:
        try:
            return super().read(name, spans)
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError from error
            raise

    def write(self, name: str, content: bytes) -> None:
        from huggingface_hub import CommitOperationAdd

        self._commit("Add rows", lambda: [CommitOperationAdd(self._in_repository(name), content)])

    def delete(self, names: Collection[str]) -> None:
        from huggingface_hub import CommitOperationDelete

        def deletions() -> list[Any]:
            return [CommitOperationDelete(self._in_repository(name)) for name in self.files().keys() & names]

        self._commit("Drop compacted objects", deletions)

    def _in_repository(self, name: str) -> str:
        return str(self._fs.resolve_path(f"{self._root}/{name}").path_in_repo)

    def _commit(self, message: str, operations: Callable[[], list[Any]]) -> None:
        from huggingface_hub import HfApi

        api, at = HfApi(self._fs.endpoint, self._fs.token), self._fs.resolve_path(self._root)
        for attempt in range(1, COMMIT_ATTEMPTS + 1):
            try:
                if changes := operations():
                    api.create_commit(
                        at.repo_id, changes, commit_message=message, repo_type=at.repo_type, revision=at.revision
                    )
                return
            except Exception as error:
                # With 404, another compaction has just deleted one of the same files.
                if status_of(error) not in (404, 409, 412) or attempt == COMMIT_ATTEMPTS:
                    raise
            time.sleep(random.uniform(0, min(5, 0.05 * 2**attempt)))
