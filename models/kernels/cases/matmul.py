"""Test cases for the matmuls: dense, stacked and of experts, in each of a model's schemes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cases.inputs import FP8_STEP, Case, CaseInputs, Sizes
from foveate.models.kernels.datatypes import Activation, Routing
from foveate.models.kernels.fp8 import takes_fp8_inputs
from foveate.models.kernels.quantized import Scheme

# Hopper's FP8 tensor cores keep about 14 bits of a sum.
_FP8_SUM_ERROR = 2.0**-7
_MAX_SPLIT_ROWS = 256


def matmul_cases(sizes: Sizes) -> Iterator[Case]:
    for activation in dict.fromkeys((sizes.tower_activation, "gelu")):  # a projector's is gelu
        yield Case("linear", activation, partial(_tower_mlp, None, 7, activation))
    for scheme in (None, *sorted(sizes.schemes, key=repr)):
        yield from _scheme_cases(scheme, sizes)


def _scheme_cases(scheme: Scheme | None, sizes: Sizes) -> Iterator[Case]:
    name = _describe(scheme)
    error = _FP8_SUM_ERROR if takes_fp8_inputs(scheme) else 0.0

    def linear(label: str, run: partial[list[Tensor]]) -> Case:
        return Case("linear", f"{name}{label}", run, error)

    for rows in sizes.rows if scheme else sizes.rows[:1]:
        yield linear(f"a gated MLP of {rows} rows", partial(_decoder_mlp, scheme, rows))
        if scheme and rows <= _MAX_SPLIT_ROWS:
            yield linear(f"split inputs, with {rows} rows", partial(_split, scheme, rows))
    if scheme:
        yield linear("a bias", partial(_tower_mlp, scheme, sizes.rows[-1], sizes.tower_activation))
    for rows in sizes.rows if sizes.latent_size else ():
        yield linear(f"a stack, with {rows} rows each", partial(_stack, scheme, rows))
    if routing := sizes.routing:
        for rows in sizes.rows:
            tokens = -(-rows * sizes.experts // routing.active) if rows > 16 else rows
            run = partial(_mix_experts, scheme, routing, tokens)
            # The first product's rounding can move an input of the second to the next FP8 number.
            yield Case("mix_experts", f"{name}{tokens} tokens", run, FP8_STEP if error else 0.0)


def _describe(scheme: Scheme | None) -> str:
    if scheme is None:
        return ""
    groups = f" in groups of {scheme.group_size}" if scheme.group_size else ""
    inputs = f" with {scheme.activations} inputs" if scheme.activations else ""
    return f"{scheme.weights}{groups}{inputs}, "


def _tower_mlp(
    scheme: Scheme | None, rows: int, activation: Activation, make: CaseInputs, sizes: Sizes
) -> list[Tensor]:
    inputs, outputs = sizes.matrix
    matrix = make.matrix(outputs, inputs, scheme=scheme, bias=True)
    linear = partial(make.kernels.linear, make.normal(rows, inputs), matrix)
    return [linear(activation), linear(residual=make.normal(rows, outputs))]


def _decoder_mlp(scheme: Scheme | None, rows: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    inputs, outputs = sizes.matrix
    linear = partial(make.kernels.linear, make.normal(rows, inputs))
    gated = make.matrix(outputs, inputs, scheme=scheme, gated=True)
    plain = make.matrix(outputs, inputs, scheme=scheme)
    residual = make.normal(rows, outputs)
    return [linear(gated, sizes.activation), linear(plain), linear(plain, None, residual)]


def _split(scheme: Scheme, rows: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    inputs, outputs = sizes.split_matrix
    linear = partial(make.kernels.linear, make.normal(rows, inputs))
    gated = make.matrix(outputs, inputs, scheme=scheme, gated=True, bias=True)
    plain = make.matrix(outputs, inputs, scheme=scheme)
    return [linear(gated, sizes.activation), linear(plain, None, make.normal(rows, outputs))]


def _stack(scheme: Scheme | None, rows: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    inputs, outputs = sizes.stacked_matrix
    stack = make.matrix(sizes.heads, outputs, inputs, scheme=scheme)
    ends = make.to_device(torch.arange(1, sizes.heads + 1) * rows)
    return [make.kernels.linear(make.normal(sizes.heads * rows, inputs), stack, group_ends=ends)]


def _mix_experts(
    scheme: Scheme | None, routing: Routing, tokens: int, make: CaseInputs, sizes: Sizes
) -> list[Tensor]:
    hidden, width = sizes.stacked_matrix
    gate_up = make.matrix(sizes.experts, width, hidden, scheme=scheme, gated=True)
    down = make.matrix(sizes.experts, hidden, width, scheme=scheme)
    scores = torch.rand(tokens, sizes.experts, generator=make.generator, device="cpu")
    scores[:, sizes.experts // 2] = 0  # an expert with no tokens
    weights, chosen = (part.to(make.kernels.device) for part in scores.topk(routing.active))
    x = make.normal(tokens, hidden)
    residual = make.normal(tokens, hidden)
    return [make.kernels.mix_experts(x, gate_up, down, chosen, weights, sizes.activation, residual)]
