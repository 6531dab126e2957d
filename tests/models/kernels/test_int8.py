"""int8 weights: the rounding, the C++ kernel, and whole models against rounded checkpoints."""

import itertools
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from foveate import LLM, ModelError
from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.models.kernels.quantized import INT8, QuantizedWeight, linear, quantize
from foveate.models.kernels.reference import Kernels
from foveate.models.layers.linear import Linear
from foveate.models.loading.matrices import MatrixSpec, load_stack
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup
from tests.support.answers import assert_same_answer, check_together, greedy
from tests.support.checkpoints.idefics3 import Reference, few_cases
from tests.support.checkpoints.recipes import (
    CARRIED,
    NAMES,
    draw_weights,
    load_cases,
    materialize,
    read,
)

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
CLOSE = {"atol": 2e-5, "rtol": 2e-5}
DECODER_MATRIX = re.compile(
    r"(?!.*vision).*(layers\.\d+\.(self_attn|mlp)\..*_proj\w*|lm_head)\.weight"
)


def rounded(weight):
    """The dequantized int8 weights, computed in NumPy."""
    values = weight.float().numpy()
    scales = np.abs(values).max(-1, keepdims=True) / np.float32(127)
    return torch.from_numpy(np.rint(values / scales) * scales)


def packed(kernels, weight, bias=None, gated=False):
    return kernels.pack(quantize(weight, INT8, CPU), bias, gated)


@pytest.fixture(params=[*instruction_sets(), "reference"])
def kernels(request):
    torch.manual_seed(0)
    return REFERENCE if request.param == "reference" else CpuKernels(3, request.param)


def test_each_row_has_its_own_scale():
    weight = torch.tensor([[1.27, -0.504, 0.016], [0, 0, 0], [-254, 3.1, 100]])
    quantized = quantize(weight, INT8, CPU)
    assert quantized.values.tolist() == [[127, -50, 2], [0, 0, 0], [-127, 2, 50]]
    assert quantized.scales[:, 0].tolist() == pytest.approx([0.01, 0, 2])


def test_a_matrix_of_many_pieces_and_its_source_is_untouched():
    weight = torch.randn(2, 1100, 4000) * torch.rand(2, 1100, 1)
    before = weight.clone()
    quantized = quantize(weight, INT8, CPU)
    assert torch.equal(quantized.dequantize(), rounded(before)) and torch.equal(weight, before)
    x = torch.randn(3, 4000) / 60
    flat = before.flatten(0, 1)
    assert_close(linear(x, quantize(flat, INT8, CPU)), x @ rounded(flat).T, **CLOSE)


def test_the_matmul(kernels):
    shapes = [(1, 1, 1), (1, 577, 67), (5, 3, 130), (7, 1025, 17), (97, 33, 129), (200, 2100, 65)]
    activations = itertools.cycle([None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
    for (rows, inputs, outputs), gated, extras in itertools.product(shapes, *[[False, True]] * 2):
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).bfloat16()
        bias = torch.randn(len(weight)) if extras else None
        residual = torch.randn(rows, outputs) if extras else None
        x = torch.randn(rows, inputs)
        activation = next(activations)
        got = kernels.linear(x, packed(kernels, weight, bias, gated), activation, residual)
        expected = REFERENCE.linear(
            x, REFERENCE.pack(rounded(weight), bias, gated), activation, residual
        )
        assert_close(got, expected, **CLOSE)


def test_every_byte_is_widened_exactly(kernels):
    values = torch.arange(-128, 128).to(torch.int8)[:, None]
    weight = QuantizedWeight(INT8, 1, values, torch.full((256, 1), 0.5))
    got = kernels.linear(torch.ones(1, 1), kernels.pack(weight))
    assert torch.equal(got, values.T / 2)


def test_a_stack_with_empty_groups(kernels):
    stack = torch.randn(5, 2 * 37, 19) * torch.rand(5, 1, 1) / 4
    x = torch.randn(120, 19)
    ends = torch.tensor([0, 1, 1, 100, 120])
    got = kernels.linear(x, packed(kernels, stack, gated=True), "silu", None, ends)
    expected = REFERENCE.linear(x, REFERENCE.pack(rounded(stack), gated=True), "silu", None, ends)
    assert_close(got, expected, **CLOSE)


def test_sums_that_would_overflow_float16_unscaled():
    half = Kernels(CPU, torch.float16)
    x = torch.full((1, 1024), 8.0).half()
    assert half.linear(x, packed(half, torch.full((1, 1024), 2.0**-7))).item() == 64


def test_the_extension_refuses_bytes_without_scales():
    fast = CpuKernels(1)
    with pytest.raises(ValueError, match="need scales"):
        fast.linear(torch.ones(1, 4), fast.pack(torch.ones(2, 4, dtype=torch.int8)))


def test_ranks_that_split_columns_hold_what_one_device_would():
    class Source:
        shapes = {"weight": (6, 11), "tripled.weight": (6, 11)}  # noqa: RUF012

        def read(self, name):
            return weight if name == "weight" else 3 * weight

    weight = torch.randn(6, 11)
    x = torch.randn(4, 11)
    single = 0
    stacked = 0
    for tp_group in (TPGroup(rank, 3) for rank in range(3)):
        weights = Weights(Source(), REFERENCE, tp_group, quantization="int8").for_decoder()
        shard = tp_group.shard(11)
        single += Linear.load_columns(weights, 6, 11, shard)(x[:, shard])
        specs = [MatrixSpec({name: 6}, 11, columns=shard) for name in ("", "tripled")]
        stack = Linear(weights, load_stack([weights] * 2, specs))
        stacked += stack(x[:, shard], group_ends=torch.tensor([4, 4]))
    assert_close(single, x @ rounded(weight).T, **CLOSE)
    assert_close(stacked, single, **CLOSE)


def with_rounded_decoder(weights, config):
    changed = dict(weights)
    for name in filter(DECODER_MATRIX.fullmatch, weights):
        changed[name] = rounded(weights[name])
        if "kv_b_proj" in name:  # the keys' half is applied to the queries, so transposed
            language = config["language_config"]
            heads = weights[name].unflatten(0, (language["num_attention_heads"], -1))
            keys, values = heads.tensor_split([language.get("qk_nope_head_dim", 128)], dim=1)
            changed[name] = torch.cat([rounded(keys.mT).mT, rounded(values)], 1).flatten(0, 1)
    return changed


@pytest.mark.parametrize("name", NAMES)
def test_each_family_answers_as_its_rounded_checkpoint_does(checkpoint_of, name, tmp_path):
    recipe = CARRIED / name
    params = greedy(6, logprobs=2)
    weights = with_rounded_decoder(draw_weights(recipe), read(recipe / "checkpoint/config.json"))
    case = min(load_cases(recipe), key=lambda case: len(case.prompt_token_ids))
    with (
        LLM(checkpoint_of(name), dtype="float32", quantization="int8") as llm,
        LLM(materialize(recipe, tmp_path, weights), dtype="float32") as expected,
    ):
        (output,) = llm.generate(case.prompt, params)
        assert_same_answer(output, expected.generate(case.prompt, params)[0])
    assert abs(output.outputs[0].cumulative_logprob - sum(case.logprobs[:6])) > 1e-4


@pytest.mark.parametrize("back_end", ["native", "transformers"])
def test_against_transformers_on_rounded_weights(tiny, tiny_copy, back_end):
    path = tiny_copy / "model.safetensors"
    save_file(with_rounded_decoder(load_file(path), {}), path, {"format": "pt"})
    cases = map(Reference(tiny_copy).answer, few_cases()[:2])
    with LLM(tiny, dtype="float32", quantization="int8", model_impl=back_end) as llm:
        check_together(llm, cases)


def test_what_cannot_be_quantized_is_refused(tiny):
    with pytest.raises(ValueError, match=r"quantization must be int8.*not 'gguf'"):
        LLM(tiny, quantization="gguf")
    with pytest.raises(ModelError, match="cannot honour quantization with several ranks"):
        LLM(tiny, quantization="int8", model_impl="transformers", tensor_parallel_size=2)
