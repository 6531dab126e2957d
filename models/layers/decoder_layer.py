"""One pre-norm layer of the decoder: attention or a recurrence, and then an MLP or experts."""

from torch import Tensor

from foveate.models.kernels.delta import RecurrentCache
from foveate.models.kernels.reference import LayerCache
from foveate.models.layers.attention import StepContext
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.experts import MixtureOfExperts
from foveate.models.layers.mlp import GatedMlp
from foveate.models.layers.norm import RmsNorm
from foveate.models.loading.weights import Weights

Cache = LayerCache | RecurrentCache


class DecoderLayer:
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(weights / name, config.hidden, config.eps, config.norm_offset)

        self._kernels = weights.kernels
        self._tp_group = weights.tp_group
        self._lora = weights.lora
        spec = config.attention[index]
        names = config.norms
        self._attention = spec.build(weights / spec.module, config.hidden)
        self._attention_norm = norm(names.attention)
        self._after_attention = norm(names.after_attention) if names.after_attention else None
        self._mlp_norm = norm(names.mlp)
        self._after_mlp = norm(names.after_mlp) if names.after_mlp else None
        self._mlp = (
            MixtureOfExperts(weights / "mlp", config.experts, config.hidden, config.activation)
            if config.experts is not None and index in config.experts.layers
            else GatedMlp(
                weights / "mlp", config.hidden, config.mlp_width, config.activation, config.mlp_bias
            )
        )

    def attend(self, x: Tensor, cache: Cache, step: StepContext) -> Tensor:
        residual = self._fused_residual(x, self._after_attention)
        part = self._attention(self._attention_norm(x), residual, cache, step)
        return self._finish(x, part, self._after_attention)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """The tokens with which `feed_forward` goes on."""
        if self._lora:
            self._lora.select_tokens(rows)
        return x.index_select(0, rows)

    def feed_forward(self, x: Tensor) -> Tensor:
        part = self._mlp(self._mlp_norm(x), self._fused_residual(x, self._after_mlp))
        return self._finish(x, part, self._after_mlp)

    def _fused_residual(self, x: Tensor, norm: RmsNorm | None) -> Tensor | None:
        """What a branch's last product adds. The ranks' outputs are summed, so only rank 0 does."""
        return x if self._tp_group.rank == 0 and norm is None else None

    def _finish(self, x: Tensor, part: Tensor, norm: RmsNorm | None) -> Tensor:
        whole = self._tp_group.all_reduce(part)
        return whole if norm is None else self._kernels.gate(norm(whole), None, residual=x)
