"""The table of native model families. Add a new family here.

Classes are named, not imported: file resolution reads this table, and must not load torch.
"""

from typing import NamedTuple

from foveate.models.loading.config import Config


class Family(NamedTuple):
    model_type: str  # as in config.json
    architecture: str  # as in config.json
    module: str  # the file's name, in both models/families/ and processors/families/
    config_class: str
    processor_class: str


FAMILIES = [
    Family(
        model_type="idefics3",
        architecture="Idefics3ForConditionalGeneration",
        module="idefics3",
        config_class="Idefics3Config",
        processor_class="Idefics3Processor",
    ),
    # On still images, SmolVLM2 is Idefics3 under another name.
    Family(
        model_type="smolvlm",
        architecture="SmolVLMForConditionalGeneration",
        module="idefics3",
        config_class="Idefics3Config",
        processor_class="Idefics3Processor",
    ),
    Family(
        model_type="phi3_v",
        architecture="Phi3VForCausalLM",
        module="phi3_vision",
        config_class="Phi3VisionConfig",
        processor_class="Phi3VisionProcessor",
    ),
    # Its checkpoints name no architecture. This is the name that vLLM's users put in hf_overrides.
    Family(
        model_type="deepseek_vl_v2",
        architecture="DeepseekVLV2ForCausalLM",
        module="deepseek_vl2",
        config_class="DeepseekVl2Config",
        processor_class="DeepseekVl2Processor",
    ),
    Family(
        model_type="h2ovl_chat",
        architecture="H2OVLChatModel",
        module="h2ovl",
        config_class="H2oVlConfig",
        processor_class="H2oVlProcessor",
    ),
    Family(
        model_type="internvl_chat",
        architecture="InternVLChatModel",
        module="internvl",
        config_class="InternVlConfig",
        processor_class="InternVlProcessor",
    ),
    Family(
        model_type="internvl",
        architecture="InternVLForConditionalGeneration",
        module="internvl",
        config_class="InternVlHfConfig",
        processor_class="InternVlHfProcessor",
    ),
    Family(
        model_type="llava_next",
        architecture="LlavaNextForConditionalGeneration",
        module="llava_next",
        config_class="LlavaNextConfig",
        processor_class="LlavaNextProcessor",
    ),
    Family(
        model_type="qwen2_vl",
        architecture="Qwen2VLForConditionalGeneration",
        module="qwen2_vl",
        config_class="Qwen2VlConfig",
        processor_class="Qwen2VlProcessor",
    ),
    Family(
        model_type="qwen2_5_vl",
        architecture="Qwen2_5_VLForConditionalGeneration",
        module="qwen2_vl",
        config_class="Qwen25VlConfig",
        processor_class="Qwen2VlProcessor",
    ),
    Family(
        model_type="qwen3_vl",
        architecture="Qwen3VLForConditionalGeneration",
        module="qwen3_vl",
        config_class="Qwen3VlConfig",
        processor_class="Qwen3VlProcessor",
    ),
    Family(
        model_type="qwen3_vl_moe",
        architecture="Qwen3VLMoeForConditionalGeneration",
        module="qwen3_vl",
        config_class="Qwen3VlMoeConfig",
        processor_class="Qwen3VlProcessor",
    ),
    Family(
        model_type="qwen3_5",
        architecture="Qwen3_5ForConditionalGeneration",
        module="qwen3_5",
        config_class="Qwen35Config",
        processor_class="Qwen35Processor",
    ),
    Family(
        model_type="qwen3_5_moe",
        architecture="Qwen3_5MoeForConditionalGeneration",
        module="qwen3_5",
        config_class="Qwen35MoeConfig",
        processor_class="Qwen35Processor",
    ),
    Family(
        model_type="gemma3",
        architecture="Gemma3ForConditionalGeneration",
        module="gemma3",
        config_class="Gemma3Config",
        processor_class="Gemma3Processor",
    ),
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
