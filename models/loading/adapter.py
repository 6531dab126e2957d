"""Reads a PEFT LoRA adapter, and refuses by name whatever else PEFT can save."""

import contextlib
import filecmp
import hashlib
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from foveate.models.errors import ModelError
from foveate.models.loading.checkpoint import read_json
from foveate.models.loading.config import Config
from foveate.models.lora import MERGE_ADVICE, Adapter, AdapterModule, lora_tensors, module_key

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The tensors show which modules are adapted, and training leaves no other trace.
_HARMLESS_KEYS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("inference_mode", "lora_dropout", "runtime_config", "ensure_weight_tying"),
    *("eva_config", "megatron_core", "qalora_group_size"),
)
# The other initializations, such as PiSSA, change the base model's weights too.
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
_FEATURES = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "fully trained modules",
    "target_parameters": "LoRA on routed experts or routers",
}


class BaseModel(NamedTuple):
    """The model that an adapter was trained on."""

    name: str
    revision: str | None


def read_adapter_config(folder: Path) -> Config:
    """Raises unless the adapter is a plain LoRA."""
    config = Config(read_json(folder / ADAPTER_CONFIG) or {}, str(folder / ADAPTER_CONFIG))
    config.ignore(*_HARMLESS_KEYS, "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    for key, supported in (
        ("peft_type", ("LORA",)),
        ("bias", (None, "none")),
        ("init_lora_weights", _PLAIN_INITIALIZATIONS),
    ):
        if (value := config.optional(key, object)) not in supported:
            raise config.error(key, f"is {value!r}, which Foveate cannot apply: {MERGE_ADVICE}")
    if unknown := [path[0] for path, value in config.unread() if value]:
        key = unknown[0]
        feature = _FEATURES.get(key, "that")
        raise config.error(key, f"is set, and Foveate cannot apply {feature}: {MERGE_ADVICE}")
    return config


def base_model(folder: Path) -> BaseModel:
    config = read_adapter_config(folder)
    if not (name := config.optional("base_model_name_or_path", str)):
        raise config.error("base_model_name_or_path", "is missing: set it to a hub id or a folder")
    return BaseModel(name, config.optional("revision", str))


@contextlib.contextmanager
def base_model_errors(adapter: str, base: str) -> Iterator[None]:
    """Trainers record their own copy of the base, which the user never named."""
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"{adapter} is a LoRA adapter, and its base model {base} cannot be used. {error} To "
            "use another copy of the base, give that as the model and the adapter in lora_modules, "
            f"or set base_model_name_or_path in {ADAPTER_CONFIG} to a hub id or an absolute path."
        ) from error


def warn_of_unused_files(folder: Path, base: Path, names: Iterable[str]) -> None:
    """Trainers often save the processor beside an adapter, and may have changed it."""
    differing = [
        name
        for name in names
        if (folder / name).is_file()
        and not ((base / name).is_file() and filecmp.cmp(folder / name, base / name))
    ]
    if differing:
        logger.warning(
            "%s has its own %s, but the base model's files are used. If training changed the "
            "prompt format or the tiling, pass chat_template or mm_processor_kwargs.",
            folder,
            ", ".join(differing),
        )


def largest_rank(folder: Path) -> int:
    """From the config alone."""
    config = read_adapter_config(folder)
    ranks = (config.optional("rank_pattern", dict) or {}).values()
    return max([config.size("r", 8), *(rank for rank in ranks if isinstance(rank, int))])


def read_adapter(folder: Path) -> Adapter:
    from safetensors import SafetensorError
    from safetensors.torch import load

    config = read_adapter_config(folder)
    path = folder / ADAPTER_WEIGHTS
    try:
        data = path.read_bytes()
        tensors = load(data)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path} ({error}): copy or download it again.") from None
    if other := sorted(tensors.keys() - {key for key, _, _ in lora_tensors(tensors)}):
        raise ModelError(
            f"{path} has {other[0]}, which is not a LoRA matrix of a linear layer. If that is a "
            "copy of an unchanged layer, save the adapter with save_embedding_layers=False. "
            f"Otherwise {MERGE_ADVICE}."
        )
    if bad := [name for name, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        raise ModelError(f"{path} has NaN or infinity in {bad[0]}: its training diverged.")
    by_name = {(name, kind): tuple(tensors[key].shape) for key, name, kind in lora_tensors(tensors)}
    modules = {
        module_key(name): _read_module(
            config, name, by_name.get((name, "A")), by_name.get((name, "B"))
        )
        for name, _ in by_name
    }
    if not modules:
        raise ModelError(f"{path} is empty: save the adapter again.")
    digest = hashlib.sha256(data)
    digest.update(json.dumps(sorted(modules.values())).encode())
    return Adapter(digest.hexdigest(), modules, data)


def _read_module(
    config: Config, name: str, a: tuple[int, ...] | None, b: tuple[int, ...] | None
) -> AdapterModule:
    if not (a and b and len(a) == len(b) == 2):
        raise ModelError(
            f"The adapter's {name} is not a linear layer with both LoRA matrices: {MERGE_ADVICE}."
        )
    rank = _by_pattern(config, "rank_pattern", name, config.size("r", 8))
    if not rank == a[0] == b[1]:
        raise config.error("r", f"and rank_pattern give {name} rank {rank}, but it has {a[0]}")
    alpha = _by_pattern(config, "alpha_pattern", name, config.get("lora_alpha", 8.0))
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora", False) else rank)
    return AdapterModule(name, a[0], a[1], b[0], scale)


def _by_pattern(config: Config, key: str, name: str, default: float) -> float:
    """As in PEFT, the first pattern that matches the end of the module's name gives the value."""
    for pattern, value in (config.optional(key, dict) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return float(value)
        except (re.error, TypeError, ValueError):
            raise config.error(
                key, f"must map regular expressions to numbers: {pattern!r}"
            ) from None
    return default
