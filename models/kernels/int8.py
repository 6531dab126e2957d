"""Weight-only int8: each row of a matrix is integers from -127 to 127, times one scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_INT8_MAX = 127
_QUANTIZE_CHUNK = 2**20  # elements, so that no float32 copy of a whole matrix is ever made
_DEQUANTIZE_CHUNK = 2**23


class Int8Weight(NamedTuple):
    values: Tensor  # int8 [..., rows, inputs]
    scales: Tensor  # float32 [..., rows]


def quantize(weight: Tensor, device: torch.device, columns: slice = slice(None)) -> Int8Weight:
    """Quantizes [..., rows, inputs] on `device`, and keeps `columns`.

    A scale comes from the whole row, so ranks that split the columns hold what one device would.
    """
    *rows, inputs = weight.shape
    kept = len(range(inputs)[columns])
    flat = weight.reshape(-1, inputs)
    values = torch.empty(len(flat), kept, dtype=torch.int8, device=device)
    scales = torch.empty(len(flat), dtype=torch.float32, device=device)
    step = max(1, _QUANTIZE_CHUNK // inputs)
    for first in range(0, 0 if values.is_meta else len(flat), step):
        part = slice(first, first + step)
        chunk = flat[part].to(device).float()
        scales[part] = chunk.abs().amax(-1) / _INT8_MAX
        divisors = scales[part, None].clamp(min=torch.finfo(torch.float32).tiny)  # a row of zeros
        values[part] = (chunk[:, columns] / divisors).round_()
    return Int8Weight(values.view(*rows, kept), scales.view(rows))


def linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ (values * scales).T + bias, in plain torch.

    The weights are scaled before the product, since unscaled sums would overflow float16.
    """
    step = max(1, _DEQUANTIZE_CHUNK // values.shape[1])
    parts = [
        functional.linear(x, (rows * row_scales[:, None]).to(x.dtype))
        for rows, row_scales in zip(values.split(step), scales.split(step), strict=True)
    ]
    out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return out if bias is None else out + bias
