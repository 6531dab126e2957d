"""Phi-3.5-vision at its real size, with random weights: memory, first token and tokens a second."""

import json
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks.worker import peak_memory
from benchmarks.workloads import DESCRIBE, photograph
from foveate import LLM, SamplingParams
from foveate.workers.forecast import forecast
from foveate.workers.hardware import Hardware
from foveate.workers.options import EngineOptions

NEW_TOKENS = 33
# A context that is short enough to fill, so that the peak can be held against the plan.
FILLED = ({"max_model_len": 1024}, {"max_model_len": 1024, "quantization": "int8"})
_RECIPE = Path(__file__).parents[1] / "tests/reference/phi35_vision"
_HIDDEN, _MLP, _LAYERS, _HEADS, _VOCABULARY = 3072, 8192, 32, 32, 32064
_TOWER, _TOWER_MLP, _TOWER_LAYERS = 1024, 4096, 24
_VISION = "model.vision_embed_tokens"


class Figures(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    load_seconds: float
    first_token_seconds: float
    tokens_a_second: float
    peak_bytes: int
    planned_bytes: int
    max_model_len: int


def shards() -> list[dict[str, list[int]]]:
    """The tensors' shapes, a decoder layer to a file."""
    clip, joined = f"{_VISION}.img_processor.vision_model", 4 * _TOWER
    rest = {
        "lm_head.weight": [_VOCABULARY, _HIDDEN],
        "model.embed_tokens.weight": [_VOCABULARY, _HIDDEN],
        "model.norm.weight": [_HIDDEN],
        f"{_VISION}.glb_GN": [1, 1, joined],
        f"{_VISION}.sub_GN": [1, 1, 1, joined],
        f"{clip}.embeddings.class_embedding": [_TOWER],
        f"{clip}.embeddings.patch_embedding.weight": [_TOWER, 3, 14, 14],
        f"{clip}.embeddings.position_embedding.weight": [577, _TOWER],
    }
    biased = {
        f"{_VISION}.img_projection.0": [_HIDDEN, joined],
        f"{_VISION}.img_projection.2": [_HIDDEN, _HIDDEN],
        f"{clip}.pre_layrnorm": [_TOWER],
        f"{clip}.post_layernorm": [_TOWER],
    }
    block = {f"self_attn.{name}_proj": [_TOWER, _TOWER] for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": [_TOWER], "layer_norm2": [_TOWER]}
    block |= {"mlp.fc1": [_TOWER_MLP, _TOWER], "mlp.fc2": [_TOWER, _TOWER_MLP]}
    for n in range(_TOWER_LAYERS):
        biased |= {f"{clip}.encoder.layers.{n}.{name}": shape for name, shape in block.items()}
    for name, shape in biased.items():
        rest |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    layer = {
        "input_layernorm": [_HIDDEN],
        "post_attention_layernorm": [_HIDDEN],
        "self_attn.qkv_proj": [3 * _HIDDEN, _HIDDEN],
        "self_attn.o_proj": [_HIDDEN, _HIDDEN],
        "mlp.gate_up_proj": [2 * _MLP, _HIDDEN],
        "mlp.down_proj": [_HIDDEN, _MLP],
    }
    layers = [
        {f"model.layers.{n}.{name}.weight": shape for name, shape in layer.items()}
        for n in range(_LAYERS)
    ]
    return [rest, *layers]


def save_checkpoint(folder: Path) -> None:
    """8.3 GB. The tokenizer is the reference checkpoint's small one."""
    shutil.copytree(_RECIPE / "checkpoint", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    del config["vision_config"]  # without it, the tower is CLIP ViT-L
    config["img_processor"]["image_dim_out"] = _TOWER
    config["rope_scaling"] |= {"short_factor": [1.0] * 48, "long_factor": [32.0] * 48}
    config |= {"hidden_size": _HIDDEN, "intermediate_size": _MLP, "num_hidden_layers": _LAYERS}
    config |= {"num_attention_heads": _HEADS, "num_key_value_heads": _HEADS}
    config |= {"vocab_size": _VOCABULARY, "original_max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    files = {}
    for number, shapes in enumerate(shards()):
        file = f"model-{number:02}.safetensors"
        tensors = {
            name: torch.empty(shape).uniform_(-0.03, 0.03).add_("norm" in name and "weight" in name)
            for name, shape in shapes.items()
        }
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / file)
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _answer(folder: Path, options: dict[str, Any]) -> Figures:
    parsed = EngineOptions.parse({"model": folder, "device": "cpu", **options})
    plan = forecast(parsed, Hardware.measure(parsed)).plan
    began = time.perf_counter()
    with LLM(folder, device="cpu", **options) as llm:
        loaded = time.perf_counter()
        prompt = {
            "prompt": f"<|user|>\n<|image_1|>\n{DESCRIBE}<|end|>\n<|assistant|>\n",
            "multi_modal_data": {"image": photograph((640, 427), "real size")},
        }
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        generation = llm._engine.submit(prompt, params)
        times = [time.perf_counter() for piece in generation.stream() for _ in piece.token_ids]
        prompt_tokens = len(generation.result().prompt_token_ids)
        if parsed.max_model_len:  # the largest step, which also takes the rest of the KV cache
            longest = {"prompt_token_ids": [100] * (parsed.max_model_len - 1)}
            llm.generate(longest, SamplingParams(max_tokens=1), use_tqdm=False)
    return Figures(
        prompt_tokens=prompt_tokens,
        new_tokens=len(times),
        load_seconds=loaded - began,
        first_token_seconds=times[0] - loaded,
        tokens_a_second=(len(times) - 1) / (times[-1] - times[0]),
        peak_bytes=peak_memory(),
        planned_bytes=plan.total_bytes,
        max_model_len=plan.max_model_len,
    )


def measure(*option_sets: dict[str, Any]) -> list[Figures]:
    """Each part in a new process, so that drawing the weights does not count as peak memory."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        pool.submit(save_checkpoint, Path(name)).result()
        return [pool.submit(_answer, Path(name), options).result() for options in option_sets]


def describe(options: dict[str, Any], figures: Figures) -> str:
    return (
        f"{options}: loaded in {figures.load_seconds:.0f} s. The first token after "
        f"{figures.prompt_tokens} of prompt took {figures.first_token_seconds:.1f} s, then "
        f"{figures.tokens_a_second:.2f} tokens a second. Peak memory: "
        f"{figures.peak_bytes / 1e9:.2f} GB, of {figures.planned_bytes / 1e9:.2f} GB planned."
    )


if __name__ == "__main__":
    print(*map(describe, FILLED, measure(*FILLED)), sep="\n")
