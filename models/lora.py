"""LoRA adapters as plain data: what one holds, and where a model can apply it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from foveate.models.errors import ModelError

NO_LORA = -1  # the slot of a token that has no adapter
MERGE_ADVICE = "merge it into its base model with PEFT's `merge_and_unload`, and run the result"

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraConfig:
    """The size of the memory that is preallocated for adapters."""

    slots: int
    max_rank: int
    max_tokens: int  # in a step


class AdapterModule(NamedTuple):
    """Adds x @ a.T @ b.T * scale to a linear layer's output."""

    name: str  # as in the adapter's file, without PEFT's prefix
    rank: int
    inputs: int
    outputs: int
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    """Plain data. It has the weights, so that all ranks compute with the bytes that were hashed."""

    digest: str
    modules: Mapping[str, AdapterModule] = field(repr=False)  # by `module_key`
    data: bytes = field(repr=False)  # the safetensors file

    @property
    def max_rank(self) -> int:
        return max(module.rank for module in self.modules.values())


def module_key(name: str) -> str:
    """A module's name without the wrappers that differ between releases of transformers."""
    parts = [part for part in name.split(".") if part not in ("", "model", "language_model")]
    return ".".join(parts[:1] + [part for part in parts[1:] if part != "vision_model"])


class LoraTarget(NamedTuple):
    outputs: int
    inputs: int
    in_tower: bool  # or in the projector


@dataclass(slots=True)
class LoraTargets:
    """The modules that an adapter may name, by `module_key`. Plain data."""

    modules: dict[str, LoraTarget] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # prefixes of modules that never run

    def check(self, adapter: Adapter) -> None:
        for key, module in adapter.modules.items():
            target = self.modules.get(key)
            if target is None and not f"{key}.".startswith(tuple(self.unused)):
                raise ModelError(
                    f"It adapts {module.name}, which is not a layer of this model that takes LoRA. "
                    f"Check that this is its base model. If it is, {MERGE_ADVICE}."
                )
            if target and (target.outputs, target.inputs) != (module.outputs, module.inputs):
                raise ModelError(
                    f"Its {module.name} is {module.outputs} x {module.inputs}, and this model's is "
                    f"{target.outputs} x {target.inputs}: use the base model it was trained on."
                )

    def touches_tower(self, adapter: Adapter) -> bool:
        return any(self.modules[key].in_tower for key in adapter.modules.keys() & self.modules)


def lora_tensors(tensors: Mapping[str, object]) -> Iterator[tuple[str, str, str]]:
    """Each LoRA matrix's key, its module's name, and "A" or "B"."""
    return ((key, match[1], match[2]) for key in tensors if (match := _TENSOR_NAME.fullmatch(key)))
