"""LoRA adapters that PEFT makes and saves, and PEFT's answers with them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from foveate import LoRARequest
from tests.support.checkpoints.idefics3 import few_cases

CONFIGS = {
    # The decoder, the projector and the tower, with ranks that fill no vector.
    "everywhere": {
        "target_modules": "all-linear",
        "r": 5,
        "lora_alpha": 3,
        "use_rslora": True,
        "rank_pattern": {"down_proj": 11, r"layers\.1\.self_attn\.q_proj": 2},
        "alpha_pattern": {"v_proj": 7, "fc1": 1},
    },
    # Parts of the fused matrices, and the head.
    "decoder": {
        "target_modules": r"(?!.*(vision|visual)).*(q_proj|v_proj|up_proj|o_proj|lm_head)",
        "r": 8,
        "lora_alpha": 16,
    },
}


@dataclass
class Tuned:
    folder: Path
    cases: list

    @property
    def request(self):
        return LoRARequest(self.folder.name, 1, self.folder)


def save_adapter(model, folder, std=0.1, **config):
    """Returns the PEFT model, whose adapter is large enough to change the answers."""
    import peft

    tuned = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    generator = torch.Generator().manual_seed(len(folder.name))
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.data = std * torch.randn(weight.shape, generator=generator)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def two_adapters(open_reference, folder, cases=None, tokens=8, std=0.1):
    made = {}
    for name, config in CONFIGS.items():
        reference = open_reference()
        reference.model = save_adapter(reference.model, folder / name, std, **config)
        answers = [reference.answer(case, tokens) for case in cases or few_cases()]
        made[name] = Tuned(folder / name, answers)
    return made


def check_interleaved(llm, base_cases, adapters):
    """One batch, in which each prompt comes with the base model and with each adapter."""
    pairs = []
    for number, case in enumerate(base_cases):
        pairs += [(case, None), *((one.cases[number], one.request) for one in adapters.values())]
    # Otherwise an ignored adapter would pass.
    first = [case for case, _ in pairs[: 1 + len(adapters)]]
    length = min(len(case.token_ids) for case in first)
    assert len({tuple(case.token_ids[:length]) for case in first}) > 1
    outputs = llm.generate(
        [case.prompt for case, _ in pairs],
        [case.params for case, _ in pairs],
        lora_request=[request for _, request in pairs],
        use_tqdm=False,
    )
    for (case, _), output in zip(pairs, outputs, strict=True):
        case.check(output)
    return outputs
