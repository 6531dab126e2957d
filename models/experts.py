"""DeepSeek's mixture of experts. Tokens are sorted by expert, and all go through one product."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveate.models.config import Config
from foveate.models.kernels.twins import Activation, Kernels
from foveate.models.layers import GatedMlp, Linear
from foveate.models.weights import Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsConfig:
    experts: int
    active: int
    shared: int
    width: int
    first_layer: int
    layer_step: int
    sigmoid: bool
    biased_choice: bool
    normalised: bool
    scale: float

    @classmethod
    def read(cls, config: Config) -> "ExpertsConfig | None":
        experts = config.optional("n_routed_experts", int)
        if not experts:
            return None
        active = config.size("num_experts_per_tok")
        if active > experts:
            raise config.error("num_experts_per_tok", f"is more than the {experts} experts")
        config.expect("n_group", 1)  # so that group limits do nothing
        methods = {
            "greedy": False,
            "gready": False,
            "group_limited_greedy": False,
            "noaux_tc": True,
        }
        return cls(
            experts=experts,
            active=active,
            shared=config.get("n_shared_experts", 0),
            width=config.size("moe_intermediate_size", 1407),
            first_layer=config.get("first_k_dense_replace", 0),
            layer_step=config.size("moe_layer_freq", 1),
            sigmoid=config.choice("scoring_func", "softmax", {"softmax": False, "sigmoid": True}),
            biased_choice=config.choice("topk_method", "greedy", methods),
            normalised=config.get("norm_topk_prob", False) and active > 1,
            scale=config.get("routed_scaling_factor", 1.0),
        )

    def covers(self, layer: int) -> bool:
        return layer >= self.first_layer and layer % self.layer_step == 0


class Router:
    """In float32 whatever the model's type, since rounding would change which experts run."""

    def __init__(self, weights: Weights, config: ExpertsConfig, hidden: int) -> None:
        if weights.kernels.dtype != torch.float32:
            weights = replace(weights, kernels=Kernels(weights.kernels.device, torch.float32))
        self._config = config
        self._logits = Linear(weights, weights.stored("weight", config.experts, hidden))
        name = "e_score_correction_bias"
        self._bias = weights.load(name, config.experts) if config.biased_choice else 0.0

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, active]."""
        config, logits = self._config, self._logits(x.float())
        scores = logits.sigmoid() if config.sigmoid else logits.softmax(-1)
        chosen = (scores + self._bias).topk(config.active).indices
        shares = scores.gather(1, chosen)
        if config.normalised:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return chosen, shares * config.scale


class MixtureOfExperts:
    """A rank holds a slice of every expert's width, so the ranks' loads are equal on any input."""

    def __init__(
        self, weights: Weights, config: ExpertsConfig, hidden: int, activation: Activation
    ) -> None:
        self._activation, width = activation, config.width
        self._router = Router(weights / "gate", config, hidden)
        self._numbers = torch.arange(config.experts, device=weights.kernels.device)
        own = weights.ranks.share(width)
        experts = [weights / "experts" / number for number in range(config.experts)]
        names = ("gate_proj.weight", "up_proj.weight")
        stack = torch.stack([e.stored(name, width, hidden)[own] for e in experts for name in names])
        self._gate_up = Linear(weights, stack.view(config.experts, -1, hidden), gated=True)
        stack = torch.stack([e.stored("down_proj.weight", hidden, width)[:, own] for e in experts])
        self._down = Linear(weights, stack)
        self._shared = None
        if config.shared:
            shared = weights / "shared_experts"
            self._shared = GatedMlp(shared, hidden, config.shared * width, activation)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        chosen, shares = self._router(x)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, self._numbers, right=True)
        grouped = x.index_select(0, order // chosen.shape[1])
        inner = self._gate_up(grouped, self._activation, group_ends=ends)
        outputs = self._down(inner, group_ends=ends).index_select(0, order.argsort())
        mixed = (outputs.view(*chosen.shape, -1) * shares[..., None]).sum(1).to(x.dtype)
        if residual is not None:
            mixed += residual
        return mixed if self._shared is None else self._shared(x, mixed)
