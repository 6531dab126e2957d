"""transformers' vision tower in front of our decoder.

The tower is transformers' whole model without its text model. Its forward pass runs until it
calls the text model, and the embeddings in that call are the encoder's rows.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from foveate.models.errors import UnsupportedVariantError
from foveate.models.families.base import CELLS_PER_TILE_SIDE, Model, ModelConfig
from foveate.models.families.loader import read_quant_format
from foveate.models.hf_backend.modules import (
    KernelLinear,
    NoEmbeddings,
    ReachedTextModel,
    stop_at_text_model,
)
from foveate.models.hf_backend.structure import (
    RenamedFiles,
    TextParts,
    edited,
    loaded_names,
    on_meta_device,
)
from foveate.models.hf_backend.text_models import read_decoder
from foveate.models.hf_backend.tower_inputs import image_token_ids, on_device, unpack_inputs
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.linear import Linear
from foveate.models.layers.tower import HALF_SCALE, TowerConfig
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights, missing_tensor

_MERGE_KEYS = ("spatial_merge_size", "scale_factor", "hidden_stride")  # patches along a row's side


@dataclass(frozen=True, slots=True, kw_only=True)
class TransformersTowerConfig(ModelConfig):
    hf_class: Any
    hf_config: Any = field(repr=False)
    max_image_tokens: int = 16384  # for the memory plan, unless the processor can tell

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        raise NotImplementedError("transformers reads the config: use `of`")

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, hf_class: Any, hf_config: Any, max_model_len: int | None
    ) -> Self:
        hf_config = copy.deepcopy(hf_config)
        text_config = hf_config.get_text_config(decoder=True)
        decoder = read_decoder(text_config, checkpoint.config.source, max_model_len)
        if hf_config.is_encoder_decoder or getattr(hf_config, "image_token_id", None) is None:
            raise UnsupportedVariantError(f"{hf_class.__name__} has no image token.")
        for section in (hf_config, text_config):  # our layers read the quantized matrices
            vars(section).pop("quantization_config", None)
        with remote_code.wrap_errors(f"{hf_class.__name__} without its weights"):
            model = on_meta_device(hf_class, hf_config)
        parts = TextParts.of(model)
        embeddings = model.get_submodule(parts.body).embed_tokens.weight
        head = model.get_submodule(parts.head)
        if {embeddings.shape, head.weight.shape} != {(decoder.vocab_size, decoder.hidden)}:
            raise UnsupportedVariantError(f"{hf_class.__name__} has tokens beyond its vocab_size.")
        vision = getattr(hf_config, "vision_config", None)
        shuffle = _first_size((vision, hf_config), _MERGE_KEYS, 1)
        deepstack = getattr(vision, "deepstack_visual_indexes", None) or ()
        tower = _approximate_tower(vision, shuffle)
        return cls(
            model_class=TransformersTower,
            decoder=replace(
                decoder, tied_head=head.weight is embeddings, deepstack_layers=len(deepstack)
            ),
            tower=tower,
            tower_blocks=tower.layers,
            pixel_scale=HALF_SCALE,  # unused: the processor normalises
            shuffle=shuffle,
            quant_format=read_quant_format(checkpoint, decoder),
            hf_class=hf_class,
            hf_config=hf_config,
        )

    @property
    def max_item_rows(self) -> int:
        return min(self.max_image_tokens, self.decoder.max_positions)


def _first_size(sections: Sequence[Any], keys: Sequence[str], default: int) -> int:
    values = (getattr(section, key, None) for section in sections for key in keys)
    return next((value for value in values if type(value) is int and value > 0), default)


def _approximate_tower(vision: Any, shuffle: int) -> TowerConfig:
    """A plain vision transformer of about the tower's width, for the memory plan."""
    heads = -(-_first_size([vision], ("embed_dim", "hidden_size"), 1024) // 64)
    patch_size = _first_size([vision], ["patch_size"], 14)
    return TowerConfig(
        width=64 * heads,
        layers=1,
        heads=heads,
        # Three times, since torch holds the activation's input and temporaries beside its output.
        mlp_width=3 * _first_size([vision], ["intermediate_size"], 256 * heads),
        tile_size=patch_size * shuffle * CELLS_PER_TILE_SIDE,
        patch_size=patch_size,
        activation="gelu",
        eps=1e-6,
    )


class TransformersTower(Model):
    def __init__(self, weights: Weights, config: TransformersTowerConfig) -> None:
        self._kernels = weights.kernels
        self._image_token_ids = image_token_ids(config.hf_config)
        whole = on_meta_device(config.hf_class, config.hf_config)
        parts = TextParts.of(whole)
        scopes = _stored_scopes(whole, weights)
        linears = {
            name: _load_linear(layer, scopes[name])
            for name, layer in whole.named_modules()
            if type(layer) is nn.Linear
            and name in scopes
            and not f"{name}.".startswith((f"{parts.body}.", f"{parts.head}."))
        }
        self._tower = _load_tower(weights, config, whole, parts, linears)
        body = _text_scope(weights, scopes, parts.body)
        self.decoder = Decoder(body, scopes.get(parts.head, weights / parts.head), config.decoder)
        # As transformers does, ignore further tensors, such as a layer that predicts drafts.
        weights.mark_used(*weights.source.shapes)

    def encode(self, items: Sequence[Tensor]) -> Tensor:
        return torch.cat([self._encode(unpack_inputs(item)) for item in items])

    def _encode(self, inputs: Mapping[str, Any]) -> Tensor:
        dtype = self._kernels.dtype
        inputs = on_device(inputs, self._kernels.device, dtype)
        try:
            self._tower(**inputs)
        except ReachedTextModel as call:
            token_ids = inputs["input_ids"][0]
            is_image = torch.isin(token_ids, token_ids.new_tensor(self._image_token_ids))
            return torch.cat([call.embeddings[0, is_image], *call.deepstack], dim=1).to(dtype)
        raise RuntimeError("its forward pass never calls the text model")


def _load_linear(layer: nn.Linear, weights: Weights) -> KernelLinear:
    has_bias = layer.bias is not None
    linear = Linear.load(weights, {"": layer.out_features}, layer.in_features, has_bias)
    return KernelLinear(layer, weights.kernels, linear)


def _stored_scopes(model: Any, weights: Weights) -> dict[str, Weights]:
    """By module, where the checkpoint has its tensors, if they need no conversion."""
    quant_format = weights.quant_format
    stored_names = weights.source.shapes or (quant_format.tensor_names if quant_format else ())
    if not stored_names:  # a memory plan
        return {name: weights / name for name, _ in model.named_modules()}
    # A quantized module has no tensor named `weight`, but is renamed as if it had.
    modules = {name.rpartition(".")[0] for name in stored_names}
    found = loaded_names(model, (f"{module}.weight" for module in sorted(modules)))
    return {
        loaded.name.removesuffix(".weight"): weights / stored.removesuffix(".weight")
        for stored, loaded in found.items()
        if not loaded.is_converted
    }


def _text_scope(weights: Weights, scopes: Mapping[str, Weights], name: str) -> Weights:
    """The text model's tensors under one prefix, which is that of its stored embeddings."""
    embeddings = scopes.get(f"{name}.embed_tokens", weights / name / "embed_tokens")
    prefix = embeddings.prefix.removesuffix("embed_tokens.")
    modules = {
        scope.prefix: f"{prefix}{module.removeprefix(f'{name}.')}."
        for module, scope in scopes.items()
        if module.startswith(f"{name}.")
    }
    return replace(weights, source=RenamedFiles(weights.source, modules), prefix=prefix)


def _load_tower(
    weights: Weights,
    config: TransformersTowerConfig,
    whole: Any,
    parts: TextParts,
    linears: Mapping[str, nn.Module],
) -> Any:
    """transformers loads what is left once the text model and `linears` are taken out."""
    kernels = weights.kernels
    pending = dict(linears)

    def strip(model: Any) -> None:
        body = model.get_submodule(parts.body)
        body.embed_tokens = NoEmbeddings(body.embed_tokens.embedding_dim, kernels)
        body.layers = nn.ModuleList()
        body.norm = nn.LayerNorm(1, bias=False)  # a model's dtype is that of its parameters
        body.forward = stop_at_text_model
        model.set_submodule(parts.head, nn.Identity())
        for name, layer in pending.items():
            model.set_submodule(name, layer)
        left = model.state_dict().keys()
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {a: b for a, b in ties if a in left and b in left}

    if weights.is_meta:
        strip(whole)
        return whole.to("meta", kernels.dtype)
    names = loaded_names(whole, weights.source.shapes)
    strip(whole)
    norm = f"{parts.body}.norm.weight"
    wanted = whole.state_dict().keys() - {norm}
    tensors = {name: _read(weights, name) for name in names if names[name].name in wanted}
    with remote_code.wrap_errors(f"the tower of {config.hf_class.__name__}"), _no_progress_bar():
        model, report = edited(config.hf_class, strip).from_pretrained(
            None,
            config=config.hf_config,
            state_dict=tensors | {norm: torch.ones(1)},
            dtype=kernels.dtype,
            output_loading_info=True,
        )
    pending.clear()  # the edited class is freed late, and would keep the matrices
    if missing := sorted(report["missing_keys"]):  # transformers would initialize them randomly
        raise missing_tensor(missing[0])
    return model.to(kernels.device)


def _read(weights: Weights, name: str) -> Tensor:
    """A copy, so that the file is not kept mapped. `stored` refuses a quantized float."""
    tensor = weights.source.read(name)
    return (weights.stored(name, *tensor.shape) if tensor.is_floating_point() else tensor).clone()


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    """It would count only the few tensors that transformers loads."""
    from transformers.utils import logging

    def hidden(make: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return make(*args, **kwargs | {"disable": True})

    previous = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
