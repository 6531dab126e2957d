"""The engine options, which `LLM`, Ray Data, the commands and the server all take."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from foveate.models.errors import suggestion
from foveate.models.files import FileRequest
from foveate.models.lora import LoraConfig
from foveate.processors.media.sources import ImageLimits
from foveate.workers.config.checks import invalid, unchecked
from foveate.workers.config.declaration import check_options, option
from foveate.workers.config.lora import check_lora_modules
from foveate.workers.config.option_checks import (
    check_context_length,
    check_device,
    check_dtype,
    check_folder,
    check_image_limit,
    check_kv_cache_dtype,
    check_model,
    check_model_impl,
)
from foveate.workers.config.speculative import (
    VERIFY_ROWS,
    SpeculativeConfig,
    check_speculative_config,
)
from foveate.workers.config.vllm_options import VLLM_OPTIONS, check_vllm_option

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GIB = 2**30

# The first four quantize while a checkpoint loads. The others are vLLM's names for its format.
Quantization = Literal[
    "int8", "int4", "w8a8", "fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors"
]

_ALL_COMMANDS = ("ask", "batch", "serve", "plan", "download", "doctor")
_INFERENCE_COMMANDS = ("ask", "batch", "serve")
_LORA_COMMANDS = ("batch", "serve", "plan")
_DEFAULT_LORAS = 4
_DEFAULT_LORA_RANK = 16
_MOST_DEFAULT_TOKENS = 2**16  # more than any plan gives a step


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    """Plain data. None means that the engine chooses. docs/api.md describes each option."""

    # The model
    model: str = option(
        DEFAULT_MODEL,
        "A hub id or a folder.",
        check=check_model,
        commands=("ask", "batch"),  # the other commands take it as an argument
        flag_has_default=True,
    )
    revision: str | None = option(
        None, "A branch, tag or commit on the hub.", commands=_ALL_COMMANDS
    )
    download_dir: str | None = option(
        None, "Where to keep downloads, in place of the Hugging Face cache.", commands=_ALL_COMMANDS
    )
    hf_token: str | bool | None = option(
        None,
        "The token for a gated or private model.",
        check=unchecked,
        secret=True,
        commands=(),  # a flag would show the token in `ps`
    )
    hf_overrides: Mapping[str, Any] | None = option(
        None, "Values that replace those in config.json.", commands=_ALL_COMMANDS
    )
    trust_remote_code: bool = option(
        False, "Allow the checkpoint's own code to run.", commands=_ALL_COMMANDS
    )
    model_impl: Literal["auto", "native", "transformers_tower", "transformers"] = option(
        "auto",
        "auto, native, transformers_tower or transformers. Each is slower than the one before, "
        "and runs more models.",
        check=check_model_impl,
        commands=_ALL_COMMANDS,
    )
    chat_template: str | None = option(
        None,
        "A Jinja template, or its file, in place of the checkpoint's.",
        commands=_INFERENCE_COMMANDS,
    )

    # LoRA
    enable_lora: bool = option(False, "Let requests bring LoRA adapters.", commands=_LORA_COMMANDS)
    lora_modules: Mapping[str, str] | None = option(
        None,
        "NAME=PATH of a LoRA adapter, which requests or rows then name. Repeat it for several.",
        check=check_lora_modules,
        commands=_LORA_COMMANDS,
        flag_type=list[str],
    )
    max_loras: int | None = option(
        None, "The most adapters in one step.", min=1, max=256, commands=_LORA_COMMANDS
    )
    max_lora_rank: int | None = option(
        None, "The largest rank of an adapter.", min=1, max=512, commands=_LORA_COMMANDS
    )
    max_cpu_loras: int | None = option(
        None, "The most requests' adapters to keep in host memory.", min=1, commands=("serve",)
    )

    # Images
    detail: Literal["auto", "low", "high"] = option(
        "auto", "low: the fewest tiles. high: the publisher's. auto: high if it fits."
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(None, "The model's own tiling options.")
    limit_mm_per_prompt: Mapping[str, int] | None = option(
        None,
        'The most images and videos in a prompt, as {"image": 4, "video": 1}.',
        check=check_image_limit,
        commands=_INFERENCE_COMMANDS,
    )
    max_image_pixels: int = option(ImageLimits().max_pixels, "Larger images are refused.", min=1)
    max_prompt_pixels: int | None = option(
        None, "The most pixels in all of a prompt's images.", min=1, commands=_INFERENCE_COMMANDS
    )
    max_image_bytes: int = option(
        ImageLimits().max_bytes,
        "Larger image files are refused.",
        min=1,
        commands=_INFERENCE_COMMANDS,
    )
    max_page_seconds: float = option(
        ImageLimits().page_seconds,
        "A PDF page that takes more CPU time is refused.",
        min=0.1,
        max=3600,
        commands=_INFERENCE_COMMANDS,
    )
    max_video_bytes: int = option(
        ImageLimits().video_bytes,
        "Larger video files are refused.",
        min=1,
        commands=_INFERENCE_COMMANDS,
    )
    max_video_pixels: int = option(
        ImageLimits().video_pixels,
        "A video with larger frames is refused.",
        min=1,
        commands=_INFERENCE_COMMANDS,
    )
    max_video_seconds: float = option(
        ImageLimits().video_seconds,
        "Longer video files are refused.",
        min=0,
        min_open=True,
        commands=_INFERENCE_COMMANDS,
    )
    max_video_decode_seconds: float = option(
        ImageLimits().video_decode_seconds,
        "A video file that takes more CPU time is refused.",
        min=0,
        min_open=True,
        commands=_INFERENCE_COMMANDS,
    )

    # Devices
    device: str = option("auto", "auto, cpu, cuda or cuda:N.", check=check_device)
    dtype: str = option("auto", "auto, float32, bfloat16 or float16.", check=check_dtype)
    quantization: Quantization | None = option(
        None,
        "int8 or int4: smaller decoder weights. w8a8 (CPU) or fp8: 8-bit arithmetic too. "
        "A quantized checkpoint needs none.",
        aliases=("-q",),
    )
    enforce_eager: bool | None = option(None, "Capture no CUDA graphs.")
    tensor_parallel_size: int = option(
        1, "Devices that share one copy of the model.", min=1, aliases=("-tp",)
    )
    placement_timeout: float | None = option(
        None, "Seconds to wait for those devices.", min=0, commands=_INFERENCE_COMMANDS
    )
    num_threads: int | None = option(
        None, "CPU threads for the model.", min=1, commands=_INFERENCE_COMMANDS
    )

    # Scheduling
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its answer, such as 8192 or 8K.",
        check=check_context_length,
        flag_type=str,
    )
    max_num_seqs: int = option(256, "The most answers in progress.", min=1)
    max_num_batched_tokens: int | None = option(None, "The most tokens in a step.", min=1)
    max_num_batched_tiles: int | None = option(None, "The most tiles encoded in a step.", min=1)
    speculative_config: Mapping[str, Any] | None = option(
        None,
        '{"method": "ngram"} drafts from n-grams. {"num_speculative_tokens": 0} turns drafts off.',
        check=check_speculative_config,
        aliases=("-sc",),
    )

    # Memory
    gpu_memory_utilization: float | None = option(
        None, "How much of the model's GPU memory to plan with.", min=0, min_open=True, max=1
    )
    gpu_share: float | None = option(
        None,
        "The part of a GPU that is this model's, where models share one.",
        min=0,
        min_open=True,
        max=1,
    )
    kv_cache_memory_bytes: int | None = option(None, "The size of the KV cache.", min=1)
    kv_cache_dtype: Literal["auto", "fp8"] = option(
        "auto", "auto: the model's dtype. fp8: half of that, on a GPU.", check=check_kv_cache_dtype
    )
    block_size: int | None = option(None, "Tokens in a block of the KV cache.", min=1)
    enable_prefix_caching: bool | None = option(
        None, "Reuse the KV cache of a prefix that prompts share.", commands=_INFERENCE_COMMANDS
    )
    image_memory_bytes: int | None = option(
        None, "Host memory for the images that are being decoded.", min=1
    )
    mm_processor_cache_gb: float | None = option(None, "GiB of encoded tiles to keep.", min=0)

    # Requests. `ask` and `batch` read the user's files, and their --seed is the sampling seed.
    allowed_local_media_path: str | None = option(
        None,
        "A folder from which file:// URLs may be read.",
        check=check_folder,
        commands=("serve",),
    )
    seed: int = option(
        0,
        "Seeds the requests that bring no seed. By default it is random.",  # in the server
        min=0,
        commands=("serve",),
    )
    max_logprobs: int = option(
        20, "The most top_logprobs that a request may ask for.", min=0, commands=("serve",)
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any], other_names: Iterable[str] = ()) -> Self:
        """Takes keyword arguments as a vLLM script would write them. None selects the default.

        `other_names` are the caller's other keywords, which may be suggested for a mistyped name.
        """
        values = {}
        for name, value in given.items():
            if name in VLLM_OPTIONS:
                check_vllm_option(name, value)
            elif name not in cls.__dataclass_fields__:
                hint = suggestion(name, [*cls.__dataclass_fields__, *other_names])
                raise TypeError(f"Foveate has no option {name!r}. {hint}")
            elif value is not None:
                values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        return cls(**values)

    def __post_init__(self) -> None:
        check_options(self)
        # With fractions of a GPU, Ray could put two ranks on one, which NCCL refuses.
        if self.gpu_share is not None and (self.tensor_parallel_size > 1 or self.device == "cpu"):
            raise invalid("gpu_share", "left out with ranks or a CPU", self.gpu_share)
        if self.tensor_parallel_size > 1 and ":" in self.device:
            raise invalid("device", "auto, cpu or cuda where Ray assigns several", self.device)

    @property
    def wants_graphs(self) -> bool:
        """Whether to capture CUDA graphs on a GPU."""
        return not self.enforce_eager

    @property
    def lora_config(self) -> LoraConfig | None:
        if not (self.enable_lora or self.lora_modules):
            return None
        named = len(self.lora_modules or ())
        return LoraConfig(
            slots=self.max_loras or min(named or _DEFAULT_LORAS, _DEFAULT_LORAS),
            max_rank=self.max_lora_rank or _DEFAULT_LORA_RANK,
            # A bidirectional span may exceed a step's budget.
            max_tokens=2 * max(self.max_num_batched_tokens or 0, _MOST_DEFAULT_TOKENS),
        )

    @property
    def speculative(self) -> SpeculativeConfig:
        return SpeculativeConfig.parse(self.speculative_config)

    @property
    def max_sampled_rows(self) -> int:
        """The most rows of logits in a step: one for each answer, and one for each draft token."""
        return max(self.max_num_seqs, VERIFY_ROWS if self.speculative.max_draft_tokens else 0)

    @property
    def kv_block_size(self) -> int:
        return self.block_size or 16

    @property
    def file_request(self) -> FileRequest:
        return FileRequest(
            model=self.model,
            revision=self.revision,
            download_dir=self.download_dir,
            token=self.hf_token,
            hf_overrides=self.hf_overrides,
            trust_remote_code=self.trust_remote_code,
            model_impl=self.model_impl,
        )

    def adapter_request(self, path: str) -> FileRequest:
        return FileRequest(
            model=path, download_dir=self.download_dir, token=self.hf_token, part="adapter"
        )

    @property
    def image_limits(self) -> ImageLimits:
        root = self.allowed_local_media_path
        default = ImageLimits()
        scaled = default.memory_bytes * self.max_image_pixels // default.max_pixels
        return ImageLimits(
            memory_bytes=self.image_memory_bytes or max(default.memory_bytes, scaled),
            max_pixels=self.max_image_pixels,
            max_prompt_pixels=self.max_prompt_pixels,
            max_bytes=self.max_image_bytes,
            page_seconds=self.max_page_seconds,
            local_root=Path(root).expanduser().resolve() if root else None,
            caches=self.mm_processor_cache_gb != 0,
            reduces_jpegs=self.quantization == "w8a8",
            max_videos=(self.limit_mm_per_prompt or {}).get("video"),
            video_bytes=self.max_video_bytes,
            video_pixels=self.max_video_pixels,
            video_seconds=self.max_video_seconds,
            video_decode_seconds=self.max_video_decode_seconds,
        )
