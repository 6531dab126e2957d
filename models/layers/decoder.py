"""The Llama-style decoder: pre-norm blocks on one flat axis of tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.kernels.delta import StateBatch
from foveate.models.kernels.reference import PagedBatch
from foveate.models.layers.attention import StepContext
from foveate.models.layers.cache_layout import group_key
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.decoder_layer import Cache, DecoderLayer
from foveate.models.layers.delta_net import DeltaNetConfig
from foveate.models.layers.linear import Linear
from foveate.models.layers.norm import RmsNorm
from foveate.models.layers.rope import Rope
from foveate.models.loading.weights import Weights

_TABLE_WIDTH_MULTIPLE = 64  # block tables are padded, since CPU replay needs unchanged shapes
_KEPT_ROWS = 18  # with drafts, steps of up to about this many rows alternate


class _Placed(NamedTuple):
    layer: DecoderLayer
    group: int  # of the KV cache
    rope: int  # 1 for the local one


class Decoder:
    def __init__(self, body: Weights, head: Weights, config: DecoderConfig) -> None:
        body = body.for_decoder()
        self._kernels = body.kernels
        self._tp_group = body.tp_group
        self.config = config
        self.lora = body.lora
        self._vocab_shard = body.tp_group.shard(config.vocab_size)
        shape = (config.vocab_size, config.hidden)
        # Kept in the stored dtype. `embed` converts only the rows that it looks up.
        self._embeddings = body.stored("embed_tokens.weight", *shape)[self._vocab_shard].to(
            body.kernels.device, copy=True
        )
        tied = self._embeddings if config.tied_head else None
        self._head = Linear.load_head(head, *shape, self._vocab_shard, tied)
        self._embedding_scale = None
        if config.scaled_embeddings:  # rounded to the model's dtype, as in training
            scale = torch.tensor(config.hidden**0.5, dtype=body.kernels.dtype, device="cpu")
            self._embedding_scale = scale.item()
        self.cache_layout = layout = config.cache_layout
        self._layers = [
            _Placed(
                DecoderLayer(body / "layers" / index, config, index),
                0 if spec.is_recurrent else layout.places[index].group,
                int(spec.local_rope),
            )
            for index, spec in enumerate(config.attention)
        ]
        self._norm = RmsNorm(body / "norm", config.hidden, config.eps, config.norm_offset)
        ropes = filter(None, (config.rope, config.local_rope))
        self._ropes = [Rope(rope, body.kernels.device, body.kernels.dtype) for rope in ropes]
        self._tables = [group_key("tables", group) for group in range(layout.groups)]
        names = ["starts", "lengths", "key_ends", *self._tables]
        names += [group_key("slots", group) for group in range(layout.groups)]
        names += [f"{name}.{n}" for n in range(len(self._ropes)) for name in ("cos", "sin")]
        names += ["state_reads", "state_writes"] if layout.tokens_per_state else []
        self._input_names = names
        run = partial(_run_from_tensors, self._layers, names)
        self._replayer = body.kernels.replayer(run, _KEPT_ROWS)

    def allocate_cache(self, blocks: int, block_size: int, state_slots: int = 0) -> list[Cache]:
        """Each layer's cache. `blocks` counts those of all groups, whose layers share buffers."""
        specs = self.config.attention
        layout = self.cache_layout
        buffers = [
            specs[layer].allocate_cache(self._kernels, self._tp_group, blocks, block_size)
            for layer in layout.buffer_layers
        ]
        return [
            spec.allocate_states(self._kernels, self._tp_group, state_slots)
            if isinstance(spec, DeltaNetConfig)
            else buffers[layout.places[layer].buffer]
            for layer, spec in enumerate(specs)
        ]

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self._look_up(token_ids)
        return rows if self._embedding_scale is None else rows.mul_(self._embedding_scale)

    def _look_up(self, token_ids: Tensor) -> Tensor:
        if self._tp_group.size == 1:
            return self._embeddings.index_select(0, token_ids).to(self._kernels.dtype)
        local_ids = token_ids - self._vocab_shard.start
        clamped = local_ids.clamp(0, len(self._embeddings) - 1)
        rows = self._embeddings.index_select(0, clamped).to(self._kernels.dtype)
        return self._tp_group.all_reduce(rows.masked_fill_((clamped != local_ids)[:, None], 0))

    def merge_image_rows(self, x: Tensor, tokens: Tensor, rows: Tensor) -> list[Tensor]:
        """Puts encoder rows at these tokens of `x`. Returns the `deepstack` argument of a call."""
        embeddings, *features = rows.split(self.config.hidden, dim=1)
        x.index_copy_(0, tokens, embeddings)
        return [x.new_zeros(x.shape).index_copy_(0, tokens, own) for own in features]

    def __call__(
        self,
        x: Tensor,
        inputs: Mapping[str, Tensor],
        caches: list[Cache],
        output_rows: Tensor | None = None,
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        """The last layer's output, for the tokens at `output_rows` or for all.

        `inputs` are the step's, by name. `deepstack[i]` is added to the output of layer i.
        """
        named = dict(inputs)
        for n, rope in enumerate(self._ropes):
            named[f"cos.{n}"], named[f"sin.{n}"] = rope(inputs["positions"], inputs["long_rope"])
        if output_rows is not None or deepstack or not self._replayer.enabled:
            return _run_layers(self._layers, caches, x, named, output_rows, deepstack)
        for name in self._tables:
            padding = -named[name].shape[1] % _TABLE_WIDTH_MULTIPLE
            named[name] = functional.pad(named[name], (0, padding))
        return self._replayer(caches, x, *map(named.__getitem__, self._input_names))

    def logits(self, hidden: Tensor) -> Tensor | None:
        """float32 logits on rank 0. The other ranks send their shard and get None."""
        logits = self._tp_group.gather_columns(
            self._head(self._norm(hidden)), self.config.vocab_size
        )
        return None if logits is None else logits.float()


def _run_from_tensors(
    layers: list[_Placed], names: list[str], caches: list[Cache], x: Tensor, *inputs: Tensor
) -> Tensor:
    """Not a method: a reference cycle through the replayer would delay freeing the weights."""
    return _run_layers(layers, caches, x, dict(zip(names, inputs, strict=True)))


def _step_context(inputs: Mapping[str, Tensor], group: int, rope: int) -> StepContext:
    starts = inputs["starts"]
    slots = inputs[group_key("slots", group)]
    tables = inputs[group_key("tables", group)]
    batch = PagedBatch(slots, starts, inputs["lengths"], tables, inputs["key_ends"])
    states = None
    if "state_reads" in inputs:
        states = StateBatch(inputs["state_reads"], inputs["state_writes"], starts)
    return StepContext(batch, inputs[f"cos.{rope}"], inputs[f"sin.{rope}"], states)


def _run_layers(
    layers: list[_Placed],
    caches: list[Cache],
    x: Tensor,
    inputs: Mapping[str, Tensor],
    output_rows: Tensor | None = None,
    deepstack: Sequence[Tensor] = (),
) -> Tensor:
    kinds = {(placed.group, placed.rope) for placed in layers}
    steps = {kind: _step_context(inputs, *kind) for kind in kinds}
    for index, ((layer, group, rope), cache) in enumerate(zip(layers, caches, strict=True)):
        x = layer.attend(x, cache, steps[group, rope])
        if output_rows is not None and index == len(layers) - 1:
            x = layer.select(x, output_rows)  # other tokens are needed only for the KV cache
            deepstack = [features.index_select(0, output_rows) for features in deepstack]
            if not len(x):
                break
        x = layer.feed_forward(x)
        if index < len(deepstack):
            x += deepstack[index]
    return x
