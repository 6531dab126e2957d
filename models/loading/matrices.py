"""Loads a rank's shard of a matrix, in whichever form the checkpoint and the options give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from foveate.models.errors import ModelError
from foveate.models.kernels.quantized import QuantizedWeight, concatenate, quantize
from foveate.models.loading.modules import StackIndex, StoredModule, find_module
from foveate.models.loading.quantization.stored import (
    ALL,
    Index,
    Matrix,
    StoredMatrix,
    group_sizes,
    take,
)
from foveate.models.loading.weights import Weights


@dataclass(frozen=True, slots=True)
class MatrixSpec:
    """Which of a checkpoint's modules make up a matrix, and a rank's shard of them."""

    # Each module's number of outputs, by its name under the prefix. "" is the prefix itself.
    outputs: Mapping[str, int]
    inputs: int
    fused: str | None = None  # a checkpoint may store all the modules as this one
    rows: Sequence[Index] | None = None  # of each module
    columns: Index = field(default_factory=lambda: ALL)
    stack: StackIndex | None = None  # if the modules are tensors with a matrix for each expert


def load_matrix(weights: Weights, spec: MatrixSpec) -> Matrix:
    """Every matrix that a checkpoint names is loaded here. A float one may be a file's view."""
    parts = _in_one_scheme(_read_rows(weights, spec))
    stored = [part for part in parts if isinstance(part, StoredMatrix)]
    if stored:
        whole = concatenate([part.weight for part in stored])
        return replace(stored[0], weight=whole).columns(spec.columns)
    dense = _joined([part for part in parts if isinstance(part, Tensor)])
    if weights.scheme is None:
        return Matrix(take(dense, 1, spec.columns))
    # Whole rows are quantized, so that the ranks hold what one device would.
    quantized = quantize(dense, weights.scheme, weights.kernels.device)
    return StoredMatrix(quantized).columns(spec.columns)


def load_dense(weights: Weights, spec: MatrixSpec) -> Tensor:
    """The matrix as floats, for a layer that rearranges it."""
    return take(_joined([_dense(part) for part in _read_rows(weights, spec)]), 1, spec.columns)


def load_stack(scopes: Sequence[Weights], specs: Sequence[MatrixSpec]) -> Tensor | QuantizedWeight:
    """The matrices of a layer's experts, on a new first axis."""
    if scopes[0].is_meta and len(specs) > 1:  # a large model has ten thousand experts
        first = load_stack(scopes[:1], specs[:1])

        def for_all(part: Tensor) -> Tensor:
            return part.new_empty((len(specs), *part.shape[1:]))

        return for_all(first) if isinstance(first, Tensor) else first.map(for_all)
    matrices = [load_matrix(weights, spec) for weights, spec in zip(scopes, specs, strict=True)]
    if any(matrix.input_order is not None for matrix in matrices):
        raise ModelError(
            f"The experts under {scopes[0].prefix} have activation order, 8-bit zero points, or "
            "shards that cut their groups, which cannot run here. Use a checkpoint without "
            "desc_act, actorder or 8-bit asymmetric weights, or fewer ranks."
        )
    parts = [matrix.weight for matrix in matrices]
    packed = [part[None] for part in parts if isinstance(part, QuantizedWeight)]
    if len(packed) == len(parts) and len({part.scheme for part in packed}) == 1:
        return concatenate(packed)
    return torch.stack([part if isinstance(part, Tensor) else part.dequantize() for part in parts])


def load_bias(weights: Weights, spec: MatrixSpec) -> Tensor:
    if fused := _fused_module(weights, spec):
        sizes = list(spec.outputs.values())
        parts = list(fused.read("bias", sum(sizes)).split(sizes))
    else:
        parts = [find_module(weights, name).read("bias", n) for name, n in spec.outputs.items()]
    return _joined([take(part, 0, rows) for part, rows in zip(parts, _rows(spec), strict=True)])


def shard_inputs(
    weights: Weights, name: str, inputs: int, stack: StackIndex | None = None
) -> Index:
    """This rank's inputs of a row-parallel module, in whole groups.

    With activation order they come group by group, for the layer before to give them so.
    """
    module = find_module(weights, name, stack)
    layout = module.layout
    scheme = layout.scheme if layout else weights.scheme
    tp_group = weights.tp_group
    sizes = group_sizes(scheme.group_size) if scheme and scheme.group_size else ()
    # Smaller units where whole groups would leave a rank with nothing.
    unit = next((size for size in sizes if inputs // size >= tp_group.size), 1)
    units = tp_group.shard(-(-inputs // unit))
    shard = slice(units.start * unit, min(units.stop * unit, inputs))
    groups = module.input_groups(inputs)
    if groups is not None:
        return groups.argsort(stable=True)[shard]
    return ALL if tp_group.size == 1 else shard


def _rows(spec: MatrixSpec) -> Sequence[Index]:
    return [ALL] * len(spec.outputs) if spec.rows is None else spec.rows


def _fused_module(weights: Weights, spec: MatrixSpec) -> StoredModule | None:
    if spec.fused is None:
        return None
    module = find_module(weights, spec.fused, spec.stack)
    return module if module.exists else None


def _read_rows(weights: Weights, spec: MatrixSpec) -> list[Tensor | StoredMatrix]:
    if fused := _fused_module(weights, spec):
        bounds = [0, *accumulate(spec.outputs.values())]
        whole = fused.matrix(bounds[-1], spec.inputs)
        parts = [_take_rows(whole, rows) for rows in map(slice, bounds, bounds[1:])]
    else:
        parts = [
            find_module(weights, name, spec.stack, spec.fused).matrix(outputs, spec.inputs)
            for name, outputs in spec.outputs.items()
        ]
    return [_take_rows(part, rows) for part, rows in zip(parts, _rows(spec), strict=True)]


def _take_rows(matrix: Tensor | StoredMatrix, rows: Index) -> Tensor | StoredMatrix:
    return take(matrix, 0, rows) if isinstance(matrix, Tensor) else matrix.rows(rows)


def _in_one_scheme(parts: Sequence[Tensor | StoredMatrix]) -> Sequence[Tensor | StoredMatrix]:
    """One product has one scheme, so parts that are quantized differently are unpacked."""
    stored = [part for part in parts if isinstance(part, StoredMatrix)]
    if len(stored) == len(parts) and all(part.is_grouped_like(stored[0]) for part in stored):
        return parts
    return [_dense(part) for part in parts]


def _dense(matrix: Tensor | StoredMatrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]
