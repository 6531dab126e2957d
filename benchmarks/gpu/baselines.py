"""transformers on the same models and work. Its images are preprocessed before it is timed."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.gpu.models import checkpoint
from benchmarks.gpu.runner import Context
from benchmarks.gpu.speed import (
    IMAGES_TABLE,
    Answered,
    Request,
    decode_limit,
    image_requests,
    seconds_of,
    time_images,
    work_of,
)
from benchmarks.gpu.tasks import PHI, QWEN
from foveate.cluster.launch import make_builder_here
from foveate.models.families.base import ModelConfig
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.devices import default_dtype
from tests.support.checkpoints import qwen_vl
from tests.support.checkpoints.idefics3 import Case


class _Qwen:
    def __init__(self, context: Context) -> None:
        self._device = context.device
        self._reference = qwen_vl.reference(checkpoint(context, QWEN), default_dtype(self._device))
        self._reference.model.to(self._device)

    def answer(self, requests: list[Request], tokens: int, kind: str = "greedy") -> Answered:
        """The images have one size, so the batch needs no padding."""
        each = [self._reference.inputs(Case(text, [image])) for text, image in requests]
        inputs = {name: torch.cat([own[name] for own in each]).to(self._device) for name in each[0]}
        run = partial(_generate, self._reference.model, tokens, **inputs)
        prompt_tokens = inputs["input_ids"].shape[1]
        return Answered(seconds_of(run, self._device), tokens * len(requests), prompt_tokens)


class _Phi:
    """transformers' CLIP and Phi-3, on as many tiles and tokens, without the projector."""

    def __init__(self, context: Context) -> None:
        self._device = context.device
        self._dtype = default_dtype(self._device)
        builder: Any = make_builder_here(EngineOptions.parse({"model": checkpoint(context, PHI)}))
        self._config = builder.estimator.config
        (request,) = image_requests(work_of(context), 1)
        size = builder.processor.measure(Chat(messages=request.messages))
        self._tokens = len(size.token_ids)
        self._tiles = size.images[0].tiles
        self._tower, self._decoder = _phi_in_transformers(self._config, self._device, self._dtype)

    def answer(self, requests: list[Request], tokens: int, kind: str = "greedy") -> Answered:
        side = self._config.tower.tile_size
        random = partial(torch.randn, device=self._device, dtype=self._dtype)
        pixels = random(len(requests) * self._tiles, 3, side, side)
        embedded = random(len(requests), self._tokens, self._config.decoder.hidden)
        mask = embedded.new_ones(embedded.shape[:2], dtype=torch.int64)

        def run() -> None:
            self._tower(pixels)
            _generate(self._decoder, tokens, inputs_embeds=embedded, attention_mask=mask)

        return Answered(seconds_of(run, self._device), tokens * len(requests), self._tokens)


def time_qwen(context: Context) -> None:
    _time(context, QWEN, _Qwen)


def time_phi(context: Context) -> None:
    _time(context, PHI, _Phi)


@torch.inference_mode()
def _time(context: Context, model: str, engine: type[_Qwen | _Phi]) -> None:
    names = {"Model": model, "Engine": "transformers"}
    limit = decode_limit(context, model, {})
    with suppress(torch.OutOfMemoryError):
        time_images(context, engine(context), names, limit)
        return
    context.report(IMAGES_TABLE, names | {"First token, ms": "does not fit"})


def _generate(model: Any, tokens: int, **inputs: torch.Tensor) -> None:
    model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)


def _phi_in_transformers(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    tower = config.tower
    decoder = config.decoder
    clip = transformers.CLIPVisionConfig(
        hidden_size=tower.width,
        intermediate_size=tower.mlp_width,
        num_hidden_layers=tower.layers - 1,  # Phi reads the last but one
        num_attention_heads=tower.heads,
        image_size=tower.tile_size,
        patch_size=tower.patch_size,
    )
    phi = transformers.Phi3Config(
        vocab_size=decoder.vocab_size,
        hidden_size=decoder.hidden,
        intermediate_size=decoder.mlp_width,
        num_hidden_layers=decoder.layers,
        num_attention_heads=decoder.attention[0].heads,
        pad_token_id=0,
        eos_token_id=2,
    )
    with device:
        return (
            transformers.AutoModel.from_config(clip, dtype=dtype).eval(),
            transformers.AutoModelForCausalLM.from_config(phi, dtype=dtype).eval(),
        )
