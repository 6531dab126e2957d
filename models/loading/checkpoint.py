"""A model's folder: its configs, and which files hold its weights."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from foveate.models.errors import ModelError, suggestion
from foveate.models.loading import remote_code
from foveate.models.loading.code_references import CONFIG_FILES, CodeReference, code_references
from foveate.models.loading.config import (
    Config,
    KeyUsage,
    leaf_paths,
    matches,
    merged,
    without_nulls,
)
from foveate.models.loading.harmless_keys import HARMLESS_KEYS, NEUTRAL_VALUES

logger = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any] | None:
    """The file's JSON object, or None if there is no such file."""
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path} ({error}): repair or fetch it again.") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object: repair or fetch it again.")
    return values


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        overrides: Mapping[str, Any] | None = None,
        classes: Mapping[str, str] | None = None,
    ) -> None:
        """`classes` maps a role, such as AutoConfig, to a trusted and installed remote class."""
        self.folder = folder
        self.classes = classes or {}
        self._overrides = overrides or {}
        self._usage: defaultdict[str, KeyUsage] = defaultdict(KeyUsage)  # by file
        self._stored = self.read("config.json")
        if "AutoConfig" in self.classes:
            with remote_code.warn_on_error():
                self._stored = self._apply_config_class(self._stored)
        values = merged(self._stored.values, self._overrides)
        self.config = Config(values, self._stored.source, self._usage["config.json"])

    def _apply_config_class(self, stored: Config) -> Config:
        """Applies the defaults and conversions of the checkpoint's remote config class."""
        name = self.classes["AutoConfig"]
        with remote_code.wrap_errors(name):
            config_class = remote_code.load_class(name, self.folder)
            values = config_class.from_pretrained(self.folder).to_dict()
        identity = {key: stored.values.get(key) for key in ("architectures", "model_type")}
        return Config(merged(stored.values, without_nulls(values)) | identity, stored.source)

    def read(self, name: str, required: bool = True) -> Config:
        """Reads one of the folder's JSON files. A missing optional file reads as empty."""
        path = self.folder / name
        values = read_json(path)
        if values is None and required:
            raise self.missing(name)
        return Config(values or {}, str(path), self._usage[name])

    def code_references(self, native: bool) -> list[CodeReference]:
        return code_references([self.read(name, required=False) for name in CONFIG_FILES], native)

    def image_processor_config(self) -> Config:
        """transformers 5 saves it inside the processor's config, earlier releases beside it."""
        nested = self.read("processor_config.json", required=False).section("image_processor")
        beside = self.read("preprocessor_config.json", required=not nested.values)
        beside.assume(**nested.values)
        return nested if nested.values else beside

    def missing(self, name: str) -> ModelError:
        return ModelError(f"{self.folder} has no {name}: copy or download the whole model.")

    def weights_entry(self, remote: Collection[str] = ()) -> str:
        """The weight file or shard index that transformers picks. `remote` files count too."""
        if name := self.config.optional("transformers_weights", str):
            if Path(name).name != name or not name.removesuffix(".index.json").endswith(
                ".safetensors"
            ):
                raise self.config.error("transformers_weights", "must name safetensors beside it")
            return name
        names = (_SINGLE_FILE, _SHARD_INDEX)
        return next((n for n in names if n in remote or (self.folder / n).is_file()), _SINGLE_FILE)

    def weight_files(self, remote: Collection[str] = ()) -> list[str]:
        entry = self.weights_entry(remote)
        if entry.endswith(".safetensors"):
            return [entry]
        index = self.read(entry)
        shards = sorted({str(name) for name in index.require("weight_map", dict).values()})
        if outside := [name for name in shards if Path(name).name != name]:
            raise index.error("weight_map", f"names {outside[0]}, which is not beside it")
        return shards

    def weight_paths(self) -> Iterator[Path]:
        for name in self.weight_files():
            if not (self.folder / name).is_file():
                raise self.missing(name)
            yield self.folder / name

    def unknown_keys(self) -> dict[str, list[str]]:
        """By file, the keys that nothing has read and that are not known to be harmless."""
        found = {
            name: [
                ".".join(path)
                for path, value in self.read(name, required=False).unread()
                if not matches(path[-1], harmless) and value != NEUTRAL_VALUES.get(path[-1])
            ]
            for name, harmless in HARMLESS_KEYS.items()
        }
        return {name: keys for name, keys in found.items() if keys}

    def check_keys(self) -> None:
        """Call once everything has read its settings: reports what nothing read."""
        self.check_overrides()
        for name, keys in self.unknown_keys().items():
            logger.warning(
                "%s sets %s, which the native model does not use. If the publisher's code does, "
                "answers will differ: compare with model_impl='transformers'.",
                self.folder / name,
                ", ".join(keys),
            )

    def check_overrides(self) -> None:
        usage = self.config.usage
        stored = set(leaf_paths(self._stored.values))
        for path in leaf_paths(self._overrides):
            if path in usage.read:
                continue
            name = ".".join(path)
            if path in stored or any(path[: len(key)] == key for key in usage.overruled):
                logger.warning("hf_overrides sets %s, which has no effect on this model.", name)
                continue
            known = {".".join(key) for key in usage.read}
            same_name = {key for key in known if key.endswith(f".{path[-1]}")}
            raise ModelError(
                f"hf_overrides sets {name}, which this model does not have. "
                f"{suggestion(name, same_name or known)} Write a.b as {{'a': {{'b': ...}}}}."
            )
