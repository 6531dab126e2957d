"""Reads the kinds of tensor that several formats share."""

import math

import torch
from torch import Tensor

from foveate.models.errors import ModelError
from foveate.models.kernels.quantized import unpack_int4
from foveate.models.loading.quantization.base import Layout, Module


def as_bytes(words: Tensor) -> Tensor:
    """The bytes of a matrix of int32, low first, along its rows."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers of 4 or 8 bits in each row of int32, low first."""
    return unpack_int4(as_bytes(words), count) if bits == 4 else as_bytes(words)[:, :count]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def flip_sign(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Between int8, and uint8 that is 128 more."""
    return (values.view(torch.uint8) ^ 0x80).view(dtype)


def read_scales(
    module: Module,
    kind: str,
    layout: Layout,
    outputs: int,
    inputs: int,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """[outputs, groups], from a scale for each block, group or row, or one for the whole matrix."""
    shape = module.shape_of(kind)
    if layout.scheme.group_size is None and shape is not None and math.prod(shape) in (1, outputs):
        return module.read(kind, *shape, dtype=dtype).reshape(-1, 1).expand(outputs, 1)
    scales = module.read(kind, -(-outputs // layout.block_rows), layout.groups(inputs), dtype=dtype)
    return scales.repeat_interleave(layout.block_rows, 0)[:outputs]


def read_groups(module: Module, kind: str, layout: Layout, inputs: int) -> Tensor | None:
    """Each input's group, unless the groups are in order."""
    if not module.has(kind):
        return None
    groups = module.read(kind, inputs, dtype=torch.int32).long()
    in_order = torch.arange(inputs, device="cpu") // (layout.scheme.group_size or inputs)
    if torch.equal(groups, in_order) or (groups == -1).all():  # -1: never filled in
        return None
    if groups.min() < 0 or groups.max() >= layout.groups(inputs):
        raise ModelError(
            f"The tensor {module.name}.{kind} names a group that does not exist. Check that "
            "config.json belongs to it, or download it again."
        )
    return groups
