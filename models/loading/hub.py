"""One commit of a Hugging Face repository in the local cache. Files are downloaded on demand."""

import contextlib
import logging
import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from foveate.models.errors import ModelError
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.locks import file_lock
from foveate.models.loading.retries import (
    TRANSIENT_STATUSES,
    advised_wait,
    response_of,
    with_retries,
)

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_SECONDS = 15
_RETRY_SECONDS = 360  # the hub's rate limits reset every five minutes
_RETRY_SECONDS_IF_CACHED = 5


class HubRepository:
    """Falls back to the cached files if the hub cannot be reached.

    `sizes` lists every available file.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        commit: str | None,
        cache: str | None,
        token: str | bool | None,
    ) -> None:
        """`commit` is the resolved `revision`, if the cluster has already pinned it."""
        from huggingface_hub import constants

        self.name = name
        self._revision = revision or "main"
        self._token = token
        self._cache = Path(cache or constants.HF_HUB_CACHE).expanduser()
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        self.unreachable: ModelError | None = None
        self.commit = commit or self._cached_commit()
        list_files = partial(self._list_files, commit or revision)
        try:
            patience = _RETRY_SECONDS_IF_CACHED if self._has_weights() else _RETRY_SECONDS
            info = with_retries(list_files, patience)
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            self.unreachable = self._explain(error)
            if not self.commit or not self.folder.is_dir():
                raise self.unreachable from None
            if not constants.HF_HUB_OFFLINE:
                logger.warning("The hub did not list %s, so the cached commit is used.", name)
            cached = (path for path in self.folder.iterdir() if path.is_file())
            self.sizes = {path.name: path.stat().st_size for path in cached}
        else:
            self.commit = str(info.sha)
            self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / self.commit

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return file_lock(self._cache / ".locks" / self._root.name / "foveate.lock")

    def find(self, name: str) -> Path | None:
        """Downloads a file if needed. huggingface_hub resumes, shows progress, and is atomic."""
        path = self.folder / name
        if name not in self.sizes:
            return None
        if not path.is_file():
            from huggingface_hub import hf_hub_download

            download = partial(
                hf_hub_download,
                self.name,
                name,
                revision=self.commit,
                cache_dir=self._cache,
                token=self._token,
            )
            try:
                with_retries(download, _RETRY_SECONDS)
            except Exception as error:
                raise self._explain(error) from None
        return path

    def missing(self, name: str, fix: str) -> ModelError:
        return self.unreachable or ModelError(f"{self.name} has no {name}: {fix}.")

    def publish(self, complete: bool) -> None:
        """Points the revision at this commit, for offline use. Call it after the last download.

        A partly downloaded commit never replaces an older one.
        """
        ref = self._root / "refs" / self._revision
        known = self._cached_commit()
        if known != self.commit and (complete or not known):
            with contextlib.suppress(OSError):  # a read-only cache
                ref.parent.mkdir(parents=True, exist_ok=True)
                temporary = ref.with_name(f".{ref.name}.{os.getpid()}")
                temporary.write_text(self.commit)
                temporary.replace(ref)

    def _list_files(self, revision: str | None) -> "ModelInfo":
        from huggingface_hub import constants, errors

        if constants.HF_HUB_OFFLINE and self.commit:  # the client is slow to import
            raise errors.OfflineModeIsEnabled
        from huggingface_hub import HfApi

        return HfApi(token=self._token).model_info(
            self.name, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
        )

    def _has_weights(self) -> bool:
        try:
            return bool(self.commit and list(Checkpoint(self.folder).weight_paths()))
        except ModelError:
            return False

    def _cached_commit(self) -> str:
        if re.fullmatch("[0-9a-f]{40}", self._revision):
            return self._revision
        try:
            return (self._root / "refs" / self._revision).read_text().strip()
        except (OSError, ValueError):
            return ""

    def _explain(self, error: Exception) -> ModelError:
        from huggingface_hub import constants, errors

        response = response_of(error)
        status = getattr(response, "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            problem = f"is gated: accept its terms at huggingface.co/{self.name} and set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"has no revision {self._revision!r}: give a branch, a tag or a commit"
        elif isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            problem = (
                "is neither a folder nor a model that the hub offers you: check the name, "
                "and set HF_TOKEN if it is private"
            )
        elif status in TRANSIENT_STATUSES:
            wait = advised_wait(response.headers)
            problem = (
                f"is not in the cache and the hub keeps answering HTTP {status}: try again "
                + (f"in {wait:.0f} s" if wait > 0 else "later")
                + (", or set HF_TOKEN for a higher rate limit" if status == 429 else "")
            )
        elif constants.HF_HUB_OFFLINE:
            problem = "is not in the cache and HF_HUB_OFFLINE is set: unset it, or give a folder"
        elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            problem = f"cannot be stored ({error}): free some space or set download_dir"
        else:
            cause = f"HTTP {status}" if status else type(error).__name__
            endpoint = re.sub("//[^/]*@", "//", constants.ENDPOINT)  # without any password
            problem = (
                f"is not in the cache and {endpoint} cannot be reached ({cause}): "
                "check the network or HF_ENDPOINT, or give a folder"
            )
        return ModelError(f"The model {self.name!r} {problem}.")
