"""The parts of a model that transformers has built, and a checkpoint's names for them."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate.models.errors import UnsupportedVariantError
from foveate.models.loading.weights import SafetensorsFiles


class TextParts(NamedTuple):
    """The names of the two modules that our decoder replaces."""

    body: str
    head: str

    @classmethod
    def of(cls, model: Any) -> "TextParts":
        body = model.get_decoder()
        head = model.get_output_embeddings()
        is_plain = all(hasattr(body, name) for name in ("embed_tokens", "layers", "norm"))
        if not is_plain or type(head) is not nn.Linear:
            raise UnsupportedVariantError(
                f"{type(model).__name__} has no separate text model with a linear head."
            )
        names = {module: name for name, module in model.named_modules()}
        return cls(names[body], names[head])


class LoadedAs(NamedTuple):
    name: str  # in the model's state dict
    is_converted: bool  # transformers splits, joins or rearranges the tensor as it loads


class RenamedFiles(SafetensorsFiles):
    def __init__(self, files: SafetensorsFiles, modules: Mapping[str, str]) -> None:
        """`modules` maps a stored module's prefix, with its last dot, to a new one."""
        super().__init__([])
        self._source = files
        self._stored_names = {}
        for stored, shape in files.shapes.items():
            prefix = stored[: stored.rfind(".") + 1]
            name = modules.get(prefix, prefix) + stored.removeprefix(prefix)
            self._stored_names[name] = stored
            self.shapes[name] = shape

    def read(self, name: str) -> Tensor:
        return self._source.read(self._stored_names[name])


def on_meta_device(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))


def edited(model_class: Any, edit: Callable[[Any], None]) -> Any:
    """A subclass whose instances are edited before transformers loads their weights."""

    def __init__(self: Any, config: Any) -> None:
        model_class.__init__(self, config)
        edit(self)

    # transformers finds a class's renamed tensors by its name and module.
    members = {"__init__": __init__, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def loaded_names(model: Any, stored_names: Iterable[str]) -> dict[str, LoadedAs]:
    """Where `from_pretrained` would put each of a checkpoint's tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    known = model.state_dict()

    def find(stored: str) -> LoadedAs:
        name, pattern = rename_source_key(
            stored, renamings, converters, model.base_model_prefix, known
        )
        if name not in known and stored in known:
            return LoadedAs(stored, is_converted=False)
        return LoadedAs(name, is_converted=pattern is not None)

    return {stored: find(stored) for stored in stored_names}
