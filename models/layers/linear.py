"""The linear layer: loading, sharding and int8 quantization of one matrix or a stack of them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveate.models.kernels.quantized import INT8, QuantizedWeight, concatenate, quantize
from foveate.models.kernels.reference import Activation
from foveate.models.loading.weights import Weights


class Linear:
    def __init__(
        self,
        weights: Weights,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> None:
        self._kernels = weights.kernels
        if isinstance(weight, Tensor) and weights.int8:
            weight = quantize(weight, INT8, self._kernels.device)
        self.matrix = self._kernels.pack(weight, bias, gated)

    @classmethod
    def load(
        cls,
        weights: Weights,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        *,
        fused: str | None = None,
        rows: Sequence[slice] | None = None,
        gated: bool = False,
    ) -> "Linear":
        """Fuses the named layers, each with its number of outputs, into one matrix.

        A checkpoint may store them already fused, as `fused`. `rows` is a rank's shard of each.
        """

        def read(kind: str, *rest: int) -> Tensor:
            if fused is not None and weights.has(f"{fused}.weight"):
                sizes = list(outputs.values())
                parts = list(weights.stored(f"{fused}.{kind}", sum(sizes), *rest).split(sizes))
            else:
                parts = [weights.stored(f"{name}.{kind}", n, *rest) for name, n in outputs.items()]
            if rows is not None:
                parts = [part[shard] for part, shard in zip(parts, rows, strict=True)]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return cls(weights, read("weight", inputs), read("bias") if bias else None, gated)

    @classmethod
    def load_columns(
        cls, weights: Weights, outputs: int, inputs: int, columns: slice, bias: bool = False
    ) -> "Linear":
        """Row-parallel: a shard of the inputs. Outputs are summed, so only rank 0 has the bias."""
        bias_vector = weights.stored("bias", outputs) if bias else None
        whole = weights.stored("weight", outputs, inputs)
        weight = (
            quantize(whole, INT8, weights.kernels.device, columns)
            if weights.int8
            else whole[:, columns]
        )
        return cls(weights, weight, bias_vector if weights.tp_group.rank == 0 else None)

    @classmethod
    def stack_columns(
        cls, weights: Weights, matrices: Sequence[Tensor], columns: slice
    ) -> "Linear":
        """Stacks a rank's shard of the inputs of each matrix."""
        if not weights.int8:
            return cls(weights, torch.stack([matrix[:, columns] for matrix in matrices]))
        parts = [quantize(matrix, INT8, weights.kernels.device, columns) for matrix in matrices]
        return cls(weights, concatenate([part[None] for part in parts]))

    def __call__(
        self,
        x: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        return self._kernels.linear(x, self.matrix, activation, residual, group_ends)
