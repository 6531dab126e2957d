"""From a model's name to a local folder, downloading only the files that are needed."""

import logging
from collections.abc import Callable
from pathlib import Path

from foveate.models.checkpoint import Checkpoint
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_WITHOUT_TOKENIZER_JSON = ("added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json")
_LISTING_TIMEOUT_SECONDS = 15


def resolve_model(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    token: str | bool | None = None,
    before_weights: Callable[[Path], object] = lambda folder: None,
) -> Path:
    """The folder of a local model, or of a hub model's snapshot.

    `before_weights` sees the folder once the configs are there, and may raise to spare the user a
    download that could not be used.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            logger.warning("%s is a folder, so revision=%r has no effect.", model, revision)
        before_weights(path)
        return path.resolve()
    if path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ModelError(f"{model} is not a folder: give the one that holds config.json.")
    return _HubModel(model, revision, download_dir, token).fetch(before_weights)


class _HubModel:
    def __init__(
        self, name: str, revision: str | None, cache: str | None, token: str | bool | None
    ) -> None:
        self._name, self._revision, self._cache, self._token = name, revision, cache, token

    def fetch(self, before_weights: Callable[[Path], object]) -> Path:
        from huggingface_hub import HfApi

        try:
            info = HfApi(token=self._token).model_info(
                self._name, revision=self._revision, timeout=_LISTING_TIMEOUT_SECONDS
            )
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            folder = self._complete_snapshot()
            if folder is None:
                raise self._explain(error) from None
            before_weights(folder)
            return folder

        listed = {sibling.rfilename for sibling in info.siblings or ()}
        if "config.json" not in listed:
            raise ModelError(f"{self._name} has no config.json: use a transformers checkpoint.")
        # Asking by the user's revision records what it points to, for offline use. The snapshot
        # is named after that commit, and the other files are pinned to it.
        folder = self._download("config.json", self._revision).parent
        wanted = _SMALL_FILES + (() if "tokenizer.json" in listed else _WITHOUT_TOKENIZER_JSON)
        for name in sorted(listed.intersection(wanted)):
            self._download(name, folder.name)
        before_weights(folder)
        for name in Checkpoint(folder).weight_files():
            if name not in listed:
                raise ModelError(f"{self._name} has no {name}: use a safetensors checkpoint.")
            self._download(name, folder.name)
        return folder

    def _download(self, name: str, revision: str | None) -> Path:
        """huggingface_hub locks, resumes, publishes atomically and draws the progress bar."""
        from huggingface_hub import hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    self._name, name, revision=revision, cache_dir=self._cache, token=self._token
                )
            )
        except Exception as error:
            raise self._explain(error) from None

    def _complete_snapshot(self) -> Path | None:
        """The weights come last, so a snapshot that has them has the rest."""
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self._name, "config.json", self._cache, self._revision)
        except ValueError:  # not a valid hub id
            return None
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        weights = Checkpoint(folder).weight_files()
        return folder if all((folder / name).is_file() for name in weights) else None

    def _explain(self, error: Exception) -> ModelError:
        from huggingface_hub import constants, errors

        name = self._name
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            problem = f"is gated: accept its terms at huggingface.co/{name} and set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"has no revision {self._revision!r}: give a branch, a tag or a commit"
        elif isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            problem = (
                "is neither a folder nor a model that the hub offers you: check the name, "
                "and set HF_TOKEN if it is private"
            )
        elif constants.HF_HUB_OFFLINE:
            problem = "is not in the cache and HF_HUB_OFFLINE is set: unset it, or give a folder"
        elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            problem = f"cannot be stored ({error}): free some space or set download_dir"
        else:
            cause = f"HTTP {status}" if status else type(error).__name__
            problem = (
                f"is not in the cache and {constants.ENDPOINT} cannot be reached ({cause}): "
                "check the network or HF_ENDPOINT, or give a folder"
            )
        return ModelError(f"The model {name!r} {problem}.")
