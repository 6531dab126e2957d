"""The linear layer. Families use it without knowing how its matrix is stored."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from foveate.models.kernels.datatypes import LoraMatrices
from foveate.models.kernels.quantized import QuantizedWeight, quantize
from foveate.models.kernels.reference import Activation
from foveate.models.loading.matrices import MatrixSpec, load_bias, load_matrix
from foveate.models.loading.modules import find_module
from foveate.models.loading.quantization.stored import ALL, Index
from foveate.models.loading.weights import Weights


class Linear:
    def __init__(
        self,
        weights: Weights,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        gated: bool = False,
        input_order: Tensor | None = None,
        spec: MatrixSpec | None = None,
    ) -> None:
        """For a matrix, or a stack, that the caller has rearranged. Others come from `load`.

        Only a layer with a `spec` can take LoRA.
        """
        self._kernels = weights.kernels
        device = self._kernels.device
        if isinstance(weight, Tensor) and weights.scheme and weights.role != "tower":
            weight = quantize(weight, weights.scheme, device)  # a tower's is its patch embedding
        self._lora = _lora_matrices(weights, spec, gated) if spec else None
        # LoRA is added before the gate is applied.
        self.matrix = self._kernels.pack(weight, bias, gated and not self._lora)
        self._input_order = None if input_order is None else input_order.to(device)

    @classmethod
    def from_spec(
        cls, weights: Weights, spec: MatrixSpec, bias: bool = False, gated: bool = False
    ) -> "Linear":
        """Every layer that a checkpoint names is built here."""
        weight, input_order = load_matrix(weights, spec)
        bias_vector = load_bias(weights, spec) if bias else None
        if spec.columns is not ALL and weights.tp_group.rank != 0:
            bias_vector = None  # the ranks' outputs are summed
        return cls(weights, weight, bias_vector, gated, input_order, spec)

    @classmethod
    def load(
        cls,
        weights: Weights,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        *,
        fused: str | None = None,
        rows: Sequence[Index] | None = None,
        gated: bool = False,
    ) -> "Linear":
        """Fuses the named layers, each with its number of outputs, into one matrix.

        A checkpoint may store them already fused, as `fused`. `rows` is a rank's shard of each.
        """
        return cls.from_spec(weights, MatrixSpec(outputs, inputs, fused, rows), bias, gated)

    @classmethod
    def load_columns(
        cls, weights: Weights, outputs: int, inputs: int, columns: Index, bias: bool = False
    ) -> "Linear":
        """Row-parallel: a shard of the inputs. Outputs are summed, so only rank 0 has the bias."""
        return cls.from_spec(weights, MatrixSpec({"": outputs}, inputs, columns=columns), bias)

    @classmethod
    def load_head(
        cls, weights: Weights, vocab_size: int, hidden: int, rows: slice, tied: Tensor | None
    ) -> "Linear":
        """`tied` is this rank's embeddings, if they serve where no head is stored."""
        weights = weights.for_role("head")
        if tied is not None and not find_module(weights, "").exists:
            return cls(weights, tied, spec=MatrixSpec({"": vocab_size}, hidden, rows=[rows]))
        return cls.load(weights, {"": vocab_size}, hidden, rows=[rows])

    def __call__(
        self,
        x: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        ordered = x if self._input_order is None else x.index_select(-1, self._input_order)
        if self._lora is None:
            return self._kernels.linear(ordered, self.matrix, activation, residual, group_ends)
        product = self._kernels.linear(ordered, self.matrix)
        return self._kernels.add_lora(x, product, self._lora, activation, residual)


def _lora_matrices(weights: Weights, spec: MatrixSpec, gated: bool) -> LoraMatrices | None:
    if weights.lora is None:
        return None
    return weights.lora.add_layer(
        {weights.prefix + name: size for name, size in spec.outputs.items()},
        spec.inputs,
        fused=spec.fused and weights.prefix + spec.fused,
        rows=spec.rows or [ALL] * len(spec.outputs),
        columns=spec.columns,
        role=weights.role,
        dtype=weights.kernels.dtype,
        gated=gated,
    )
