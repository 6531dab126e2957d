"""The table of native model families. Add a new family here.

Config classes are named, not imported: file resolution reads this table, and must not load torch.
"""

from typing import NamedTuple

from foveate.models.loading.config import Config


class Family(NamedTuple):
    model_type: str  # as in config.json
    architecture: str  # as in config.json
    config_class: str  # "module:Class", in this package


FAMILIES = [
    Family("idefics3", "Idefics3ForConditionalGeneration", "idefics3:Idefics3Config"),
    Family("phi3_v", "Phi3VForCausalLM", "phi3_vision:Phi3VisionConfig"),
    # Its checkpoints name no architecture. This is the name that vLLM's users put in hf_overrides.
    Family("deepseek_vl_v2", "DeepseekVLV2ForCausalLM", "deepseek_vl2:DeepseekVl2Config"),
    Family("h2ovl_chat", "H2OVLChatModel", "h2ovl:H2oVlConfig"),
    Family("llava_next", "LlavaNextForConditionalGeneration", "llava_next:LlavaNextConfig"),
]


def native_family(config: Config) -> Family | None:
    """Matches by architecture, or by `model_type` if the config names no architecture."""
    architectures: list[str] = config.get("architectures", [])
    model_type = config.get("model_type", "")
    if architectures:
        return next((family for family in FAMILIES if family.architecture in architectures), None)
    return next((family for family in FAMILIES if family.model_type == model_type), None)


def architecture_name(config: Config) -> str:
    architectures: list[str] = config.get("architectures", [])
    return ", ".join(map(str, architectures)) or config.get("model_type", "an unnamed architecture")
