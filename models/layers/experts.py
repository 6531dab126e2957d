"""The mixture of experts. Tokens are sorted by expert, for one grouped matmul."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveate.models.kernels.reference import Activation, Kernels, Routing
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import GatedMlp
from foveate.models.loading.config import Config
from foveate.models.loading.matrices import MatrixSpec, load_stack, shard_inputs
from foveate.models.loading.modules import StackIndex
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
    gated_shared_width: int = 0  # of one more shared expert, whose output has a sigmoid gate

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


def _load_experts(weights: Weights, config: ExpertsConfig, hidden: int) -> tuple[Linear, Linear]:
    """The stacks of gate and up, and of down. Experts are stored one by one or as two stacks."""
    width = config.width
    numbers = range(config.experts)
    is_stacked = weights.has("gate_up_proj")
    scopes = [weights if is_stacked else weights / number for number in numbers]
    gate_ups = []
    downs = []
    for number, scope in enumerate(scopes):
        stack = StackIndex(number, config.experts) if is_stacked else None
        shard = shard_inputs(scope, "down_proj", width, stack)
        names = {"gate_proj": width, "up_proj": width}
        gate_ups.append(MatrixSpec(names, hidden, "gate_up_proj", (shard, shard), stack=stack))
        downs.append(MatrixSpec({"down_proj": hidden}, width, columns=shard, stack=stack))
    gate_up = Linear(weights, load_stack(scopes, gate_ups), gated=True)
    return gate_up, Linear(weights, load_stack(scopes, downs))


def _load_router(weights: Weights, experts: int, hidden: int) -> Linear:
    """Runs in float32 whatever the model's dtype, since rounding would change which experts run."""
    if weights.kernels.dtype != torch.float32:
        weights = replace(weights, kernels=Kernels(weights.kernels.device, torch.float32))
    return Linear.load(weights.for_role("exact"), {"": experts}, hidden)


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
        self._gate_up, self._down = _load_experts(weights / "experts", config, hidden)
        self._shared = None
        if config.shared:
            self._shared = GatedMlp(
                weights / "shared_experts", hidden, config.shared * config.width, activation
            )
        self._shared_gate = None
        if config.gated_shared_width:
            width = config.gated_shared_width
            self._shared = GatedMlp(weights / "shared_expert", hidden, width, activation)
            self._shared_gate = Linear.load(
                weights.for_role("exact"), {"shared_expert_gate": 1}, hidden
            )

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        chosen, scores = self._kernels.route(self._router(x.float()), self._bias, self._routing)
        mixed = self._kernels.mix_experts(
            x, self._gate_up.matrix, self._down.matrix, chosen, scores, self._activation, residual
        )
        if self._shared is None:
            return mixed
        if self._shared_gate is None:
            return self._shared(x, mixed)
        return self._kernels.gate(self._shared(x, None), self._shared_gate(x), residual=mixed)
