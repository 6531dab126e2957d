"""Resolves a model name to local files. Downloads only its configs, code and weights."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from foveate.models.errors import ModelError
from foveate.models.families.registry import native_family
from foveate.models.loading import remote_code
from foveate.models.loading.adapter import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BaseModel,
    base_model,
    base_model_errors,
    read_adapter_config,
    warn_of_unused_files,
)
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.code_references import CONFIG_FILES, CodeReference, code_files
from foveate.models.loading.config import matches
from foveate.models.loading.fingerprint import digest
from foveate.models.loading.formats import other_format_error
from foveate.models.loading.hub import HubRepository

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    *CONFIG_FILES,
    "additional_chat_templates/default.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
)
_PICKLED_ENTRIES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_WITHOUT_TOKENIZER_JSON = ("added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json")
# Remote code and transformers may read a vocabulary or a config of any name.
_DATA_SUFFIXES = (
    ".bpe",
    ".jinja",
    ".json",
    ".model",
    ".spm",
    ".tiktoken",
    ".txt",
    ".vocab",
    ".yaml",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class FileRequest:
    model: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    model_impl: str = "auto"
    weights: bool = True
    # `adapter` is a LoRA adapter alone, and `base` a model without any adapter in its folder.
    part: Literal["all", "adapter", "base"] = "all"
    ahead_of_time: bool = False  # also fetch code that may be trusted only later
    commits: Mapping[str, str] = field(default_factory=dict)  # already pinned, by repository


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFiles:
    """A resolved model. Plain data, whose paths are valid on one node."""

    folder: Path
    native: bool = True
    transformers_tower: bool = False  # if not native: whether our decoder runs the text model
    classes: Mapping[str, str] = field(default_factory=dict)  # trusted remote classes, by role
    modules: Path | None = None  # the cache that holds their code
    commits: Mapping[str, str] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)  # by file, to compare between nodes
    weight_bytes: int = 0
    has_weights: bool = False
    adapter: Path | None = None  # if the name was a LoRA adapter's. `folder` is then its base.
    base_model: BaseModel | None = None  # of that adapter


def is_folder(model: str) -> bool:
    """Also judges by the name's form, since the folder may exist only on another node."""
    path = Path(model).expanduser()
    return path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1


def resolve_files(request: FileRequest) -> ModelFiles:
    """Safe to run in many processes at once: each file is downloaded and installed by one."""
    files = _resolve_one(request)
    if files.base_model is None:
        return files
    name, revision = files.base_model
    with base_model_errors(request.model, name):
        base = _resolve_one(replace(request, model=name, revision=revision, part="base"))
    if not request.commits:  # or an earlier call has warned
        warn_of_unused_files(files.folder, base.folder, _SMALL_FILES)
    digests = {**base.digests, **files.digests}
    if commit := base.commits.get(name):
        digests["the base model's commit"] = commit
    commits = {**base.commits, **files.commits}
    return replace(
        base, adapter=files.folder, base_model=files.base_model, commits=commits, digests=digests
    )


def _resolve_one(request: FileRequest) -> ModelFiles:
    if is_folder(request.model):
        folder = Path(request.model).expanduser()
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder: give the one that holds config.json.")
        if request.revision is not None:
            logger.warning(
                "%s is a folder, so revision=%r has no effect.", folder, request.revision
            )
        return _Resolver(request, folder.resolve(), None, {}).run()
    hub = _repository(request, request.model, request.revision)
    with hub.locked():
        files = _Resolver(request, hub.folder, hub, {hub.name: hub}).run()
        hub.publish(complete=files.has_weights)
    return files


def _repository(request: FileRequest, name: str, revision: str | None) -> HubRepository:
    return HubRepository(
        name, revision, request.commits.get(name), request.download_dir, request.token
    )


@dataclass
class _Resolver:
    request: FileRequest
    folder: Path
    hub: HubRepository | None
    repositories: dict[str, HubRepository]  # the model's, and those that hold its remote code
    used: dict[str, Path] = field(default_factory=dict)

    def run(self) -> ModelFiles:
        part = self.request.part
        if part == "adapter" or (part == "all" and self._find(ADAPTER_CONFIG)):
            return self._adapter_files()
        self._check_is_whole_model()
        self._fetch(_SMALL_FILES)
        checkpoint = Checkpoint(self.folder, self.request.hf_overrides)
        native = self.request.model_impl == "native" or (
            self.request.model_impl == "auto" and native_family(checkpoint.config) is not None
        )
        wants_code = self.request.trust_remote_code or self.request.ahead_of_time
        references = checkpoint.code_references(native) if wants_code else []
        if "tokenizer.json" not in self.used:
            self._fetch(_WITHOUT_TOKENIZER_JSON)
        if self.hub and (not native or any(ref.role == "AutoTokenizer" for ref in references)):
            self._fetch(n for n in self.hub.sizes if n.endswith(_DATA_SUFFIXES) and "/" not in n)
        code: dict[CodeReference, dict[str, Path]] = {}
        for reference in references:
            with remote_code.warn_on_error(native):
                code[reference] = self._fetch_code(reference)
        weights = self._weight_files(checkpoint, native)
        has_weights = self._fetch_weights(weights)  # last: having them implies having the rest
        trusted = code if self.request.trust_remote_code else {}
        installed = remote_code.install_all(trusted, self.folder, optional=native)
        return ModelFiles(
            folder=installed.folder,
            native=native,
            transformers_tower=self.request.model_impl == "transformers_tower",
            classes=installed.classes,
            modules=installed.cache,
            commits=self._commits(),
            digests=self._digests(),
            weight_bytes=sum(map(self._size, weights)),
            has_weights=has_weights,
        )

    def _commits(self) -> dict[str, str]:
        return {name: repository.commit for name, repository in self.repositories.items()}

    def _digests(self) -> dict[str, str]:
        """Files from the hub need none, since their commit identifies them."""
        return {} if self.hub else {name: digest(path) for name, path in self.used.items()}

    def _names(self) -> list[str]:
        return list(self.hub.sizes) if self.hub else [path.name for path in self.folder.glob("*")]

    def _adapter_files(self) -> ModelFiles:
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            if self._find(name) is None:
                fix = "give a PEFT LoRA adapter that was saved as safetensors"
                error = ModelError(f"{self.request.model} has no {name}: {fix}.")
                raise self.hub.missing(name, fix) if self.hub else error
            read_adapter_config(self.folder)  # so that a refusal comes before the download
        return ModelFiles(
            folder=self.folder,
            commits=self._commits(),
            digests=self._digests(),
            has_weights=True,
            base_model=self._base_model() if self.request.part == "all" else None,
        )

    def _base_model(self) -> BaseModel:
        """As in transformers, a whole model in the adapter's folder is its base."""
        self._fetch(_SMALL_FILES)
        has_weights = any(matches(name, ["model*.safetensors"]) for name in self._names())
        if has_weights and "config.json" in self.used:
            return BaseModel(self.request.model, self.request.revision)
        return base_model(self.folder)

    def _check_is_whole_model(self) -> None:
        if self._find("config.json") is not None:
            return
        foreign = [
            name for name in self._names() if name.endswith(".gguf") or name.startswith("adapter_")
        ]
        if error := other_format_error(self.request.model, "config.json", foreign):
            raise error
        if self.hub:
            raise self.hub.missing("config.json", "use a transformers checkpoint")

    def _weight_files(self, checkpoint: Checkpoint, native: bool) -> list[str]:
        names = self._names()
        entry = checkpoint.weights_entry(names)
        if entry.endswith(".json"):
            self._find(entry)
        if self.request.weights and entry not in names and not (self.hub and self.hub.unreachable):
            # transformers reads a local folder's pickled weights itself.
            is_loadable = not native and not self.hub and any(n in names for n in _PICKLED_ENTRIES)
            if not is_loadable and (error := other_format_error(self.request.model, entry, names)):
                raise error
        return checkpoint.weight_files(names)

    def _find(self, name: str) -> Path | None:
        path = self.hub.find(name) if self.hub else self.folder / name
        if path is None or not path.is_file():
            return None
        self.used[name] = path
        return path

    def _fetch(self, names: Iterable[str]) -> None:
        for name in names:
            self._find(name)

    def _size(self, name: str) -> int:
        path = self.folder / name
        if path.is_file():
            return path.stat().st_size
        return self.hub.sizes.get(name, 0) if self.hub else 0

    def _fetch_code(self, reference: CodeReference) -> dict[str, Path]:
        name = reference.repository
        if name and name not in self.repositories:
            self.repositories[name] = _repository(self.request, name, None)
        files = code_files(reference, self.repositories[name].find if name else self._find)
        if name and self.repositories[name] is not self.hub:
            self.repositories[name].publish(complete=True)
        if self.request.trust_remote_code:
            remote_code.check_packages(reference, files)
        return files

    def _fetch_weights(self, names: list[str]) -> bool:
        if self.request.weights or self.hub is None:
            for name in names:
                if self._find(name) is None and self.hub:
                    raise self.hub.missing(name, "use a safetensors checkpoint")
        return all((self.folder / name).is_file() for name in names)
