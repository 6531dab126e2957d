"""Which checkpoints have a native family. Light, since fetching files depends on it."""

from foveate.models.loading.config import Config

# By `model_type`.
NATIVE_ARCHITECTURES = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "phi3_v": "Phi3VForCausalLM",
    # Its checkpoints name none. This is what vLLM makes its users write.
    "deepseek_vl_v2": "DeepseekVLV2ForCausalLM",
    "h2ovl_chat": "H2OVLChatModel",
    "llava_next": "LlavaNextForConditionalGeneration",
}


def native_family(config: Config) -> str | None:
    """A key of the table above. `model_type` counts only where no architecture is named."""
    architectures: list[str] = config.get("architectures", [])
    model_type = config.get("model_type", "")
    for family, architecture in NATIVE_ARCHITECTURES.items():
        if architecture in architectures or (not architectures and model_type == family):
            return family
    return None


def architecture_name(config: Config) -> str:
    architectures: list[str] = config.get("architectures", [])
    return ", ".join(map(str, architectures)) or config.get("model_type", "an unnamed architecture")
