"""Checks that transformers' tower with our decoder computes what transformers' whole model does.

Both sides run a miniature of the model, with random weights: the checkpoint's own classes and
config, one block of the tower, and a few narrow decoder layers. So the check needs no download,
and costs the same for any size of decoder and any weight format. It covers the tensors' names,
the embeddings, positions and mask that reach the text model, its layers, and the logits.
"""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.models.hf_backend.structure import TextParts, edited, on_meta_device
from foveate.models.hf_backend.text_models import read_decoder
from foveate.models.hf_backend.tower import TransformersTowerConfig
from foveate.models.hf_backend.tower_inputs import on_device
from foveate.models.kernels.delta_slots import NO_SLOT, PREVIOUS_TOKEN
from foveate.models.kernels.reference import Kernels
from foveate.models.layers.cache_layout import group_key
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.parallel import TPGroup

TOLERANCE = 1e-3  # of logits whose standard deviation is about 1
_CPU = torch.device("cpu")
_VOCAB_SIZE = 64
_MLP_WIDTH = 32
_WINDOW = 16
_NEW_TOKENS = 3
_MLP_KEYS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_EXPERT_ATTEMPTS = 3


class SamplePrompt(NamedTuple):
    inputs: Mapping[str, Any]  # the processor's outputs, for transformers
    # The same prompt, as the engine gets it.
    items: Sequence[Tensor]  # one for each image
    image_indices: Tensor
    positions: Tensor  # [tokens, axes]


def logit_error(config: TransformersTowerConfig, prompt: SamplePrompt) -> float:
    """The largest difference in any logit of the prompt and of a few generated tokens."""
    # Rounding may break a tie between two experts differently, but not under several weights.
    for seed in range(_EXPERT_ATTEMPTS if config.decoder.experts else 1):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            error = _compare(config, prompt, torch.Generator().manual_seed(seed))
        if error <= TOLERANCE:
            break
    return error


def _compare(
    config: TransformersTowerConfig, prompt: SamplePrompt, generator: torch.Generator
) -> float:
    from transformers.core_model_loading import revert_weight_conversion

    hf_config = copy.deepcopy(config.hf_config)
    _cut_layers(hf_config.get_text_config(decoder=True), config.decoder)
    hf_class = edited(config.hf_class, _skip_repeated_blocks)
    reference = on_meta_device(hf_class, hf_config)
    narrow_config = _narrow_text_model(reference, config.decoder)
    _draw_weights(reference, generator)
    stored = revert_weight_conversion(reference, reference.state_dict())
    token_ids, expected = _generate(reference, prompt.inputs)

    decoder = read_decoder(narrow_config, "the miniature", max_model_len=1)
    decoder = replace(decoder, deepstack_layers=config.decoder.deepstack_layers)
    miniature = replace(
        config, hf_class=hf_class, hf_config=hf_config, decoder=decoder, quant_format=None
    )
    model = miniature.build(Weights(_InMemory(stored), Kernels(_CPU, torch.float32), TPGroup()))
    wide_rows = model.encode(prompt.items).unflatten(1, (-1, config.decoder.hidden))
    rows = wide_rows[:, :, : decoder.hidden].flatten(1)
    logits = _decode(model.decoder, token_ids % _VOCAB_SIZE, rows, prompt)
    return float((logits - expected).abs().max().nan_to_num(torch.inf))


def _cut_layers(text_config: Any, decoder: DecoderConfig) -> None:
    """Keeps the layers up to the first of each kind, and shortens a window so that it is passed."""
    with_experts = decoder.experts.layers if decoder.experts else ()
    kinds = [(spec, layer in with_experts) for layer, spec in enumerate(decoder.attention)]
    layers = min(max(2, 1 + decoder.deepstack_layers, 1 + max(map(kinds.index, kinds))), len(kinds))
    for key, value in list(vars(text_config).items()):
        if key.endswith("layer_types") and value:
            setattr(text_config, key, value[:layers])
    text_config.num_hidden_layers = layers
    if getattr(text_config, "sliding_window", None):
        text_config.sliding_window = _WINDOW


def _skip_repeated_blocks(model: Any) -> None:
    """A tower's block that is like an earlier one loses its weights, and passes its input on."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    text_modules = set(model.get_decoder().modules())
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and m not in text_modules]
    for blocks in lists:
        outputs: dict[object, list[Any]] = {}  # of the first block of each kind
        for block in blocks:
            if not isinstance(block, GradientCheckpointingLayer):
                continue
            matrices = (m.weight.shape for m in block.modules() if isinstance(m, nn.Linear))
            kind = (type(block), *matrices)
            if kind in outputs:
                for members in (block._modules, block._parameters, block._buffers):
                    members.clear()
                vars(block).update(forward=partial(_pass_on, outputs[kind]))
                vars(block).update(_is_hf_initialized=True)
            else:
                outputs[kind] = []
                block.register_forward_hook(partial(_record, outputs[kind]))


def _record(outputs: list[Any], module: nn.Module, args: Any, output: Any) -> None:
    outputs.append(output)


def _pass_on(outputs: list[Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return (hidden_states, *outputs[-1][1:]) if isinstance(outputs[-1], tuple) else hidden_states


def _narrow_text_model(model: Any, decoder: DecoderConfig) -> Any:
    """Gives the model a text model that reads only the first columns of the embeddings.

    Returns its config.
    """
    parts = TextParts.of(model)
    wide = model.get_submodule(parts.body)
    config = copy.deepcopy(wide.config)
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or decoder.hidden // heads
    is_grouped = config.num_key_value_heads != heads
    config.num_attention_heads = min(heads, 2)
    config.num_key_value_heads = 1 if is_grouped else config.num_attention_heads
    config.hidden_size = min(decoder.hidden, config.num_attention_heads * head_size)
    config.vocab_size = _VOCAB_SIZE
    config.pad_token_id = None
    for key in _MLP_KEYS:
        if getattr(config, key, None):
            setattr(config, key, _MLP_WIDTH)
    width = config.hidden_size

    def narrowed(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if deepstack := kwargs.get("deepstack_visual_embeds"):
            kwargs = kwargs | {"deepstack_visual_embeds": [own[:, :width] for own in deepstack]}
        return args, kwargs | {"inputs_embeds": kwargs["inputs_embeds"][..., :width]}

    body = on_meta_device(type(wide), config)
    body.register_forward_pre_hook(narrowed, with_kwargs=True)
    body.embed_tokens.register_forward_pre_hook(lambda _, args: (args[0] % _VOCAB_SIZE,))
    body.embed_tokens.register_forward_hook(
        lambda _, args, rows: functional.pad(rows, (0, decoder.hidden - width))
    )
    has_bias = model.get_submodule(parts.head).bias is not None
    model.set_submodule(parts.body, body)
    model.set_submodule(parts.head, nn.Linear(width, _VOCAB_SIZE, has_bias, device="meta"))
    return config


def _draw_weights(model: Any, generator: torch.Generator) -> None:
    """Every layer keeps its input's scale, so that a difference anywhere reaches the logits."""
    model.to_empty(device=_CPU).float().eval()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            weight.uniform_(-(3**0.5), 3**0.5, generator=generator)
            if weight.ndim > 1 and not isinstance(module, nn.Embedding):
                weight /= (weight.shape[-1] if weight.ndim == 3 else weight[0].numel()) ** 0.5
            elif weight.ndim == 1:
                weight.mul_(0.2).add_(name != "bias")
            vars(weight)["_is_hf_initialized"] = True
    model.initialize_weights()  # the buffers, such as rotary frequencies


def _generate(model: Any, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The tokens that went into the model, and the logits after each."""
    from transformers import GenerationConfig

    outputs: list[Any] = []
    model.register_forward_hook(partial(_record, outputs))
    model.generation_config = GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False)
    inputs = on_device(inputs, _CPU, torch.float32)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 0
    token_ids = model.generate(**inputs)[0, :-1]
    return token_ids, torch.cat([output.logits[0] for output in outputs])


def _decode(decoder: Decoder, token_ids: Tensor, rows: Tensor, prompt: SamplePrompt) -> Tensor:
    """Our logits after each token, in one prefill into one block of each KV cache group."""
    count = len(token_ids)
    later = prompt.positions.max() + 1 + torch.arange(count - len(prompt.positions))
    positions = torch.cat([prompt.positions, later[:, None].expand(-1, prompt.positions.shape[1])])
    is_long = count > (decoder.config.rope.switch or count)
    x = decoder.embed(token_ids)
    deepstack = decoder.merge_image_rows(x, prompt.image_indices, rows)
    inputs = {
        "positions": positions,
        "long_rope": torch.full([count], int(is_long)),
        "key_ends": torch.arange(count) + 1,
        "starts": torch.tensor([0, count]),
        "lengths": torch.tensor([count]),
        "state_reads": torch.tensor([NO_SLOT] + [PREVIOUS_TOKEN] * (count - 1)),
        "state_writes": torch.full([count], NO_SLOT),
    }
    groups = decoder.cache_layout.groups
    for group in range(groups):
        inputs[group_key("slots", group)] = torch.arange(count) + group * count
        inputs[group_key("tables", group)] = torch.tensor([[group]])
    caches = decoder.allocate_cache(groups, count, state_slots=1)
    logits = decoder.logits(decoder(x, inputs, caches, deepstack=deepstack))
    assert logits is not None, "there is one rank"
    return logits


class _InMemory(SafetensorsFiles):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__([])
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        return self._tensors[name]
