"""vLLM's options that Foveate accepts, so that scripts carry over, but does not use."""

import logging
from typing import NamedTuple

logger = logging.getLogger(__name__)


class VllmOption(NamedTuple):
    flag_type: type | None  # of its hidden flag in `foveate serve`, if it has one
    ignored_because: str = ""  # any value is accepted, with a warning
    accepted: tuple[object, ...] = ()  # or else only these, which describe what Foveate does
    aliases: tuple[str, ...] = ()


VLLM_OPTIONS = {
    "swap_space": VllmOption(str, "a preempted request is recomputed"),
    "distributed_executor_backend": VllmOption(str, "ranks always run on Ray"),
    "image_input_type": VllmOption(None, "images may be of any kind"),
    "image_input_shape": VllmOption(None, "images may be of any size"),
    "image_feature_size": VllmOption(None, "each image's token count is worked out"),
    "image_token_id": VllmOption(None, "it is read from the checkpoint"),
    "enable_chunked_prefill": VllmOption(
        bool, "prefill is always chunked, by max_num_batched_tokens"
    ),
    "disable_custom_all_reduce": VllmOption(bool, "there is no custom all-reduce"),
    "enable_tower_connector_lora": VllmOption(bool, "an adapter always applies to the tower too"),
    "fully_sharded_loras": VllmOption(bool, "an adapter is sharded as its layers are"),
    "lora_dtype": VllmOption(str, accepted=("auto",)),
    "enable_auto_tool_choice": VllmOption(bool, "tool_choice='auto' is always allowed"),
    "tool_call_parser": VllmOption(str, "the format is read from the chat template"),
    "reasoning_parser": VllmOption(str, "the tags are read from the chat template"),
    "exclude_tools_when_tool_choice_none": VllmOption(bool, "they are always left out"),
    "enable_log_requests": VllmOption(bool, "no requests are logged"),
    "disable_log_stats": VllmOption(bool, "no statistics are logged"),
    "chat_template_content_format": VllmOption(str, accepted=("auto",)),
    "generation_config": VllmOption(str, accepted=("auto",)),
    "load_format": VllmOption(str, accepted=("auto", "safetensors")),
    "pipeline_parallel_size": VllmOption(int, accepted=(1,), aliases=("-pp",)),
    "scheduling_policy": VllmOption(str, accepted=("fcfs",)),
    "tokenizer_mode": VllmOption(str, accepted=("auto",)),
}


def check_vllm_option(name: str, value: object) -> None:
    option = VLLM_OPTIONS[name]
    if value is None:
        return
    if option.ignored_because:
        logger.warning("%s is not needed: %s.", name, option.ignored_because)
    elif value not in option.accepted:
        raise ValueError(f"Foveate has only {name}={option.accepted[0]!r}: leave it out.")
