"""Test cases on which a GPU kernel must match its reference, for the self-check and the tests.

The reference runs on the CPU in float32, on the same values, so its rounding error is negligible.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cases.cache import cache_cases
from foveate.models.kernels.cases.delta import delta_cases
from foveate.models.kernels.cases.inputs import TOLERANCES, Case, CaseInputs, Sizes
from foveate.models.kernels.cases.matmul import matmul_cases
from foveate.models.kernels.datatypes import LoraMatrices, Routing
from foveate.models.kernels.reference import Kernels

__all__ = [
    "TOLERANCES", "Case", "CaseInputs", "Sizes", "error_of", "kernel_cases", "relative_error",
]  # fmt: skip

_CPU = torch.device("cpu")


def error_of(case: Case, kernels: Kernels, sizes: Sizes) -> float:
    """The largest relative error of `kernels` against the reference kernels."""
    results = case.run(CaseInputs(kernels, kernels.dtype), sizes)
    reference = Kernels(_CPU, torch.float32, has_fp8_arithmetic=kernels.has_fp8_arithmetic)
    expected = case.run(CaseInputs(reference, kernels.dtype), sizes)
    return max(map(relative_error, results, expected))


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to its row's largest entry. NaN gives infinity."""
    if result.shape != expected.shape:
        return torch.inf
    expected = expected.cpu().float()
    differences = (result.cpu().float() - expected).abs()
    errors = differences.amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).max())


def kernel_cases(sizes: Sizes) -> Iterator[Case]:
    """Cases for each kernel that a model of these sizes calls."""
    yield Case("rms_norm", "", _rms_norm)
    yield Case("layer_norm", "", _layer_norm)
    yield from matmul_cases(sizes)
    yield from cache_cases(sizes)
    yield from delta_cases(sizes)
    yield Case("packed_attention", "", _packed_attention)
    if sizes.tower_rope:
        yield Case("rotate_packed", "", _rotate_packed)
        yield Case("segment_attention", "", _segment_attention)
    if routing := sizes.routing:
        yield Case("route", "", partial(_route, routing))
    for rows in (sizes.rows[0], sizes.rows[-1]) if sizes.lora_rank else ():
        yield Case("add_lora", f"{rows} rows", partial(_add_lora, rows))
    yield Case("add_gumbel_noise", "", _gumbel_noise)
    yield Case("nucleus_argmax", "", _nucleus_argmax)


def _rms_norm(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    # The latent is a slice of a wider matmul output.
    return [
        make.kernels.rms_norm(make.normal(5, width + 64)[:, :width], make.normal(width), 0.1)
        for width in filter(None, (sizes.hidden, sizes.latent_size))
    ]


def _layer_norm(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    width = sizes.tower_width
    x = make.to_device(make.random(5, width) + 2)
    return [make.kernels.layer_norm(x, make.normal(width), make.normal(width), 0.1)]


def _packed_attention(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    lengths = [37, 37, 1, 20, 37]
    qkv = make.normal(sum(lengths), 3 * sizes.tower_width)
    return [make.kernels.packed_attention(qkv, lengths, sizes.tower_heads)]


def _segment_attention(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    lengths = [70, 1, 75, 4, 1]  # the third crosses a tile's edge
    reach = torch.tensor([(n, length - 1 - n, 0) for length in lengths for n in range(length)])
    qkv = make.normal(len(reach), 3 * sizes.tower_width)
    columns = make.to_device(reach.int())[:, :2]
    return [make.kernels.segment_attention(qkv, columns, sizes.tower_heads)]


def _rotate_packed(make: CaseInputs, sizes: Sizes, patches: int = 19) -> list[Tensor]:
    half = sizes.tower_width // sizes.tower_heads // 2
    cos, sin = (make.normal(patches, half).float() for _ in range(2))
    return [make.kernels.rotate_packed(make.normal(patches, 3 * sizes.tower_width), cos, sin)]


def _route(routing: Routing, make: CaseInputs, sizes: Sizes, tokens: int = 21) -> list[Tensor]:
    # In float32, where no two scores tie. The first row becomes the bias.
    logits = torch.randn(tokens + 1, sizes.experts, generator=make.generator, device=_CPU)
    logits = logits.to(make.kernels.device)
    routes = (make.kernels.route(logits[1:], bias, routing) for bias in (None, logits[0] / 10))
    zeros = torch.zeros(tokens, sizes.experts)
    return [zeros.scatter_add(1, chosen.cpu(), weights.cpu()) for chosen, weights in routes]


def _add_lora(rows: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    """Uneven parts and ranks. Slots come in runs, as in prefill, and then there is one for all."""
    inputs = sizes.stacked_matrix[0]
    outputs = 2 * sizes.stacked_matrix[1]
    rank = sizes.lora_rank
    slots = torch.tensor([1, -1, 0, *[1] * 6, *[0] * 5], device=_CPU).repeat(rows)
    results = []
    for gated, row_slots in ((True, slots), (False, slots[:1])):
        lora = LoraMatrices(
            a=make.to_device(make.random(2, 3, rank, inputs, std=inputs**-0.5)),
            b=make.to_device(make.random(2, rank, outputs, std=rank**-0.5)),
            ranks=make.to_device(torch.tensor([[rank, 0, 1], [rank // 2, rank, rank - 1]])),
            part_starts=make.to_device(torch.tensor([0, outputs - 7, outputs - 2, outputs])),
            row_slots=make.to_device(row_slots),
            gated=gated,
        )
        x = make.normal(rows, inputs)
        product = make.normal(rows, outputs)
        ending = (sizes.activation, None) if gated else (None, make.normal(rows, outputs))
        results.append(make.kernels.add_lora(x, product, lora, *ending))
    return results


def _gumbel_noise(make: CaseInputs, _sizes: Sizes) -> list[Tensor]:
    logits = make.random(2, 1040).float().to(make.kernels.device)
    return [make.kernels.add_gumbel_noise(logits, make.to_device(torch.tensor([7, 2**55 + 12345])))]


def _nucleus_argmax(make: CaseInputs, _sizes: Sizes) -> list[Tensor]:
    """The scores have ties. The result is one-hot, so that any other token is a large error."""
    scores = make.random(5, 4200).float().mul(4).round()
    scores -= scores.amax(1, keepdim=True)
    noisy = scores / 4 + make.random(5, 4200).float() * 4
    top_p = torch.tensor([1e-6, 0.3, 0.9, 0.99, 1], device=_CPU)
    inputs = (x.to(make.kernels.device) for x in (scores, noisy, top_p))
    chosen = make.kernels.nucleus_argmax(*inputs)[:, None]
    return [(chosen == torch.arange(4200, device=chosen.device)).float()]
