"""The mixture of experts. Tokens are sorted by expert, for one grouped matmul."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveate.models.kernels.reference import Activation, Kernels, Routing
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import GatedMlp
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

# By `topk_method`: whether a learned bias affects which experts are chosen.
_BIASED_CHOICE = {"greedy": False, "gready": False, "group_limited_greedy": False, "noaux_tc": True}
_SIGMOID = {"softmax": False, "sigmoid": True}  # by `scoring_func`


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsConfig:
    experts: int
    shared: int
    width: int
    layers: frozenset[int]  # the others have a dense MLP
    biased_choice: bool
    routing: Routing

    @classmethod
    def read_deepseek(cls, config: Config, layers: int) -> "ExpertsConfig | None":
        experts = config.optional("n_routed_experts", int)
        if not experts:
            return None
        active = _active_experts(config, experts)
        first_layer = config.get("first_k_dense_replace", 0)
        layer_step = config.size("moe_layer_freq", 1)
        config.expect(n_group=1)  # so that group limits do nothing
        config.ignore("topk_group", "aux_loss_alpha", "seq_aux", "ep_size")
        return cls(
            experts=experts,
            shared=config.get("n_shared_experts", 0),
            width=config.size("moe_intermediate_size", 1407),
            layers=frozenset(n for n in range(first_layer, layers) if n % layer_step == 0),
            biased_choice=config.choice("topk_method", "greedy", _BIASED_CHOICE),
            routing=Routing(
                active=active,
                sigmoid=config.choice("scoring_func", "softmax", _SIGMOID),
                normalised=config.get("norm_topk_prob", False) and active > 1,
                scale=config.get("routed_scaling_factor", 1.0),
            ),
        )

    @classmethod
    def read_qwen(
        cls, config: Config, layers: int, always_normalised: bool = False
    ) -> "ExpertsConfig | None":
        experts = config.get("num_local_experts", config.get("num_experts", 128))
        config.ignore("output_router_logits", "router_aux_loss_coef")
        if always_normalised:
            config.assume(norm_topk_prob=True)
        step = config.size("decoder_sparse_step", 1)
        dense = config.get("mlp_only_layers", list[int]())
        if not experts:
            return None
        return cls(
            experts=experts,
            shared=0,
            width=config.size("moe_intermediate_size", 768),
            layers=frozenset(range(step - 1, layers, step)).difference(dense),
            biased_choice=False,
            routing=Routing(
                active=_active_experts(config, experts),
                sigmoid=False,
                normalised=always_normalised or config.get("norm_topk_prob", False),
                scale=1.0,
            ),
        )


def _active_experts(config: Config, experts: int) -> int:
    active = config.size("num_experts_per_tok", config.defaults.get("num_experts_per_tok"))
    if active > experts:
        raise config.error("num_experts_per_tok", f"is more than the {experts} experts")
    return active


def _expert_matrices(
    weights: Weights, config: ExpertsConfig, hidden: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each expert's gate, up and down matrices, which are stored one by one or as two stacks."""
    width = config.width
    if weights.has("gate_up_proj"):
        gates_and_ups = _stack(weights, "gate_up_proj", config.experts, 2 * width, hidden)
        downs = _stack(weights, "down_proj", config.experts, hidden, width)
        yield from zip(*gates_and_ups.chunk(2, dim=1), downs, strict=True)
        return
    for expert in (weights / number for number in range(config.experts)):
        yield (
            expert.stored("gate_proj.weight", width, hidden),
            expert.stored("up_proj.weight", width, hidden),
            expert.stored("down_proj.weight", hidden, width),
        )


def _stack(weights: Weights, name: str, experts: int, outputs: int, inputs: int) -> Tensor:
    """The published stacks are transposed. As in transformers, only the shape tells."""
    if weights.shape_of(name) == (experts, outputs, inputs):
        return weights.stored(name, experts, outputs, inputs)
    return weights.stored(name, experts, inputs, outputs).transpose(1, 2)


def _load_router(weights: Weights, experts: int, hidden: int) -> Linear:
    """Runs in float32 whatever the model's dtype, since rounding would change which experts run."""
    if weights.kernels.dtype != torch.float32:
        weights = replace(weights, kernels=Kernels(weights.kernels.device, torch.float32))
    return Linear(replace(weights, int8=False), weights.stored("weight", experts, hidden))


class MixtureOfExperts:
    """A rank holds a slice of every expert's width, so the ranks' loads are equal on any input."""

    def __init__(
        self, weights: Weights, config: ExpertsConfig, hidden: int, activation: Activation
    ) -> None:
        self._kernels = weights.kernels
        self._activation = activation
        self._routing = config.routing
        self._router = _load_router(weights / "gate", config.experts, hidden)
        name = "gate.e_score_correction_bias"
        self._bias = weights.load(name, config.experts) if config.biased_choice else None
        width = config.width
        shard = weights.tp_group.shard(width)
        experts = list(_expert_matrices(weights / "experts", config, hidden))
        stack = torch.stack([matrix[shard] for gate, up, _ in experts for matrix in (gate, up)])
        self._gate_up = Linear(weights, stack.view(config.experts, -1, hidden), gated=True)
        downs = [down for _, _, down in experts]
        self._down = Linear.stack_columns(weights, downs, shard)
        self._shared = None
        if config.shared:
            self._shared = GatedMlp(
                weights / "shared_experts", hidden, config.shared * width, activation
            )

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        chosen, scores = self._kernels.route(self._router(x.float()), self._bias, self._routing)
        mixed = self._kernels.mix_experts(
            x, self._gate_up.matrix, self._down.matrix, chosen, scores, self._activation, residual
        )
        return mixed if self._shared is None else self._shared(x, mixed)
