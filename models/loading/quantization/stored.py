"""A quantized matrix as a checkpoint groups it, and how to take rows and columns of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveate.models.kernels.quantized import QuantizedWeight, Scheme, pack_int4, unpack_int4

Index = slice | Tensor  # a tensor is int64, on the CPU
ALL = slice(None)
GROUP_MULTIPLE = 16  # the kernels take groups of any multiple of this


class Matrix(NamedTuple):
    """What `Kernels.pack` takes."""

    weight: Tensor | QuantizedWeight
    input_order: Tensor | None = None  # if set, the weight multiplies x[:, input_order]


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    weight: QuantizedWeight
    groups: Tensor | None = None  # each column's group, if a group's columns are not neighbours
    columns_per_input: int = 1  # 2 where an 8-bit value is held as two int4 columns

    def rows(self, rows: Index) -> Self:
        return replace(self, weight=self.weight.map(lambda part: take(part, 0, rows)))

    def is_grouped_like(self, other: "StoredMatrix") -> bool:
        if (self.weight.scheme, self.weight.inputs) != (other.weight.scheme, other.weight.inputs):
            return False
        if self.groups is None or other.groups is None:
            return self.groups is other.groups
        return torch.equal(self.groups, other.groups)

    def dequantize(self) -> Tensor:
        """In float32."""
        weight, order = self.columns(ALL)
        assert isinstance(weight, QuantizedWeight)
        dense = weight.dequantize()
        if order is None:
            return dense
        inputs = self.weight.inputs // self.columns_per_input
        return dense.new_zeros(len(dense), inputs).index_add_(1, order.to(dense.device), dense)

    def columns(self, inputs: Index) -> Matrix:
        """The same values at these inputs, in groups of neighbours.

        A shard that cuts groups gets smaller groups. Scattered groups are sorted, and padded.
        """
        weight = self.weight
        size = weight.scheme.group_size
        if self.groups is None and inputs is ALL:
            return Matrix(weight)
        per_input = self.columns_per_input
        columns = _arange(weight.inputs).view(-1, per_input)[inputs].flatten()
        if size is None:
            values = _take_values(weight, columns)
            return Matrix(replace(weight, inputs=len(columns), values=values))
        groups = columns // size if self.groups is None else self.groups[columns]
        for smaller in group_sizes(size):
            firsts = groups[::smaller]
            if torch.equal(groups, firsts.repeat_interleave(smaller)[: len(groups)]):
                return Matrix(_regrouped(weight, columns, firsts, smaller))
        return _sorted_by_group(weight, columns, groups, size, per_input)


def take(tensor: Tensor, dim: int, index: Index) -> Tensor:
    """Indexes one axis. A slice gives a view."""
    if isinstance(index, slice):
        return tensor[(ALL,) * dim + (index,)]
    if tensor.is_meta:  # indexing on that device imports torch's compiler, which takes a second
        return tensor.new_empty((*tensor.shape[:dim], len(index), *tensor.shape[dim + 1 :]))
    return tensor.index_select(dim, index.to(tensor.device))


def group_sizes(size: int) -> Iterator[int]:
    """The sizes into which the kernels can split a group, from the largest."""
    return (part for part in range(size, 0, -GROUP_MULTIPLE) if size % part == 0)


def _arange(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _take_values(weight: QuantizedWeight, columns: Tensor) -> Tensor:
    values = weight.values
    per_byte = 2 if weight.scheme.weights == "int4" else 1
    if values.is_meta:
        return values.new_empty(len(values), -(-len(columns) // per_byte))
    first = int(columns[0])
    end = first + len(columns)
    if first % per_byte == end % per_byte == 0 and torch.equal(columns, _arange(end)[first:]):
        return values[:, first // per_byte : end // per_byte].clone()
    if per_byte == 1:
        return take(values.view(torch.uint8), 1, columns).view(values.dtype)
    return pack_int4(take(unpack_int4(values, weight.inputs), 1, columns))


def _regrouped(
    weight: QuantizedWeight, columns: Tensor, groups: Tensor, size: int
) -> QuantizedWeight:
    """Each run of `size` of these columns lies in one of these groups."""
    return QuantizedWeight(
        replace(weight.scheme, group_size=size),
        len(columns),
        _take_values(weight, columns),
        take(weight.scales, 1, groups),
        None if weight.zeros is None else take(weight.zeros, 1, groups),
    )


def _sorted_by_group(
    weight: QuantizedWeight, columns: Tensor, groups: Tensor, size: int, per_input: int
) -> Matrix:
    counts = groups.bincount()
    value_bytes = 0.5 if weight.scheme.weights == "int4" else 1
    group_bytes = weight.scales.itemsize + (weight.zeros is not None)

    def runs_of(run: int) -> Tensor:
        return (counts + run - 1) // run

    size = min(
        group_sizes(size), key=lambda n: int(runs_of(n).sum()) * (n * value_bytes + group_bytes)
    )
    runs = runs_of(size)
    padding = runs * size - counts
    by_group = groups.argsort(stable=True)
    places = _arange(len(groups)) + (padding.cumsum(0) - padding)[groups[by_group]]
    order = groups.new_zeros(int(runs.sum()) * size).index_copy_(0, places, by_group)
    result = _regrouped(weight, columns[order], _arange(len(runs)).repeat_interleave(runs), size)
    if padding.any() and not result.values.is_meta:
        is_padding = torch.ones_like(order, dtype=torch.bool).index_fill_(0, places, False)
        result = _zeroed(result, is_padding.to(result.values.device), size)
    return Matrix(result, order // per_input)


def _zeroed(weight: QuantizedWeight, columns: Tensor, size: int) -> QuantizedWeight:
    if weight.zeros is None:
        values = weight.values.view(torch.uint8).masked_fill(columns, 0)
        return replace(weight, values=values.view(weight.values.dtype))
    zeros = weight.zeros.repeat_interleave(size, 1)
    values = torch.where(columns, zeros, unpack_int4(weight.values, weight.inputs))
    return replace(weight, values=pack_int4(values))


def in_groups(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    scheme: Scheme,
    inputs: int,
    groups: Tensor | None = None,
) -> StoredMatrix:
    """From a checkpoint's tensors, laid out as in `QuantizedWeight`.

    int8 values that have zeros are unsigned, as the zeros are.
    """
    size = scheme.group_size
    if scheme.weights == "int8" and zeros is not None:
        # The kernels have no int8 with zeros. A byte is its low half plus 16 times its high half,
        # so each input becomes two int4 columns, each with a scale and a zero of its own.
        groups = _arange(inputs) // (size or inputs) if groups is None else groups
        groups = torch.stack([2 * groups, 2 * groups + 1], -1).flatten()
        scales = torch.stack([scales, 16 * scales], -1).flatten(1)
        zeros = unpack_int4(zeros, 2 * zeros.shape[1])
        halves = replace(scheme, weights="int4", group_size=size or 128)
        return StoredMatrix(QuantizedWeight(halves, 2 * inputs, values, scales, zeros), groups, 2)
    if size is None:
        scales = scales.float()
    return StoredMatrix(QuantizedWeight(scheme, inputs, values, scales, zeros), groups)
