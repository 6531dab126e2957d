"""The one set of options that every way in takes."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from foveate.models.errors import suggestion
from foveate.models.files import FileRequest
from foveate.processors.media.sources import ImageLimits
from foveate.workers.config.checks import check_bool, check_float, check_int

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GIB = 2**30

_DTYPES = {
    "auto": "auto",
    "float32": "float32",
    "float": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
}
# vLLM options with nothing to do here, and why.
_NOT_NEEDED = {
    "swap_space": "a preempted request is recomputed",
    "distributed_executor_backend": "ranks always run on Ray",
    "image_input_type": "images may be of any kind",
    "image_input_shape": "images may be of any size",
    "image_feature_size": "each image's token count is worked out",
    "image_token_id": "it is read from the checkpoint",
    "enable_chunked_prefill": "prefill is always chunked, by max_num_batched_tokens",
    "disable_custom_all_reduce": "there is no custom all-reduce",
    "disable_log_stats": "no statistics are logged",
}
# vLLM options of which only the values that ask for nothing special are met.
_ONLY = {
    "chat_template_content_format": ("auto",),
    "generation_config": ("auto",),
    "kv_cache_dtype": ("auto",),
    "load_format": ("auto", "safetensors"),
    "pipeline_parallel_size": (1,),
    "scheduling_policy": ("fcfs",),
    "tokenizer_mode": ("auto",),
}
_SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_COUNTS = (
    "tensor_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_num_batched_tiles",
    "kv_cache_memory_bytes",
    "block_size",
    "max_image_pixels",
    "max_image_bytes",
    "num_threads",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    """Plain data. None means that the engine chooses; docs/api.md describes each."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | bool | None = field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    model_impl: Literal["auto", "native", "transformers"] = "auto"
    chat_template: str | None = None

    device: str = "auto"
    dtype: str = "auto"
    quantization: Literal["int8"] | None = None
    enforce_eager: bool | None = None
    tensor_parallel_size: int = 1
    placement_timeout: float | None = None
    num_threads: int | None = None
    seed: int = 0

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    max_num_batched_tiles: int | None = None
    max_logprobs: int = 20

    gpu_share: float | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    block_size: int | None = None
    enable_prefix_caching: bool | None = None
    mm_processor_cache_gb: float | None = None

    detail: Literal["auto", "low", "high"] = "auto"
    mm_processor_kwargs: Mapping[str, Any] | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None
    max_image_pixels: int = ImageLimits().max_pixels
    max_image_bytes: int = ImageLimits().max_bytes
    allowed_local_media_path: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], neighbours: Iterable[str] = ()) -> Self:
        """From keyword arguments as a vLLM script would write them. None takes the default.

        `neighbours` are other names that a mistyped one may have meant.
        """
        known = [option.name for option in fields(cls)]
        values = {}
        for name, value in given.items():
            if name in _NOT_NEEDED:
                logger.warning("%s is not needed: %s.", name, _NOT_NEEDED[name])
            elif name in _ONLY:
                if value is not None and value not in _ONLY[name]:
                    raise ValueError(f"Foveate has only {name}={_ONLY[name][0]!r}: leave it out.")
            elif name not in known:
                hint = suggestion(name, [*known, *neighbours])
                raise TypeError(f"Foveate has no option {name!r}. {hint}")
            elif value is not None:
                values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        if "dtype" in values:
            name = str(values["dtype"]).removeprefix("torch.")
            values["dtype"] = _DTYPES.get(name, name)
        if "device" in values:
            values["device"] = str(values["device"])
        if values.get("model_impl") == "vllm":
            values["model_impl"] = "native"
        if values.get("max_model_len") in ("auto", -1, "-1"):
            del values["max_model_len"]
        elif length := re.fullmatch(r"(\d+)([kKmM]?)", str(values.get("max_model_len"))):
            values["max_model_len"] = int(length[1]) * _SUFFIXES[length[2]]
        return cls(**values)

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None:
                check_int(name, value, 1)
        check_int("seed", self.seed, 0)
        check_int("max_logprobs", self.max_logprobs, 0)
        for name in ("mm_processor_cache_gb", "placement_timeout"):
            if (value := getattr(self, name)) is not None:
                check_float(name, value, 0)
        for name in ("gpu_share", "gpu_memory_utilization"):
            if (value := getattr(self, name)) is not None:
                check_float(name, value, 0, 1, exclusive=True)
        # Ray could put two ranks on one GPU, which NCCL refuses.
        alone = self.tensor_parallel_size == 1 and self.device != "cpu"
        self._check("gpu_share", alone or self.gpu_share is None, "left out with ranks or a CPU")
        check_bool("trust_remote_code", self.trust_remote_code)
        for name in ("enable_prefix_caching", "enforce_eager"):
            if (value := getattr(self, name)) is not None:
                check_bool(name, value)
        for name in ("hf_overrides", "mm_processor_kwargs", "limit_mm_per_prompt"):
            self._check(name, isinstance(getattr(self, name), Mapping | None), "a dict")
        for name in ("revision", "download_dir", "chat_template", "allowed_local_media_path"):
            self._check(name, isinstance(getattr(self, name), str | None), "a string")
        self._check("model", isinstance(self.model, str) and self.model, "a hub id or a folder")
        self._check("dtype", self.dtype in _DTYPES.values(), "auto, float32, bfloat16 or float16")
        known_quantization = self.quantization in (None, "int8")
        self._check("quantization", known_quantization, "int8, made from an unquantized checkpoint")
        self._check("detail", self.detail in ("auto", "low", "high"), "auto, low or high")
        known_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        self._check("device", known_device, "auto, cpu, cuda or cuda:N")
        numbered = self.tensor_parallel_size > 1 and ":" in self.device
        self._check("device", not numbered, "auto, cpu or cuda where Ray assigns several")
        known_impl = self.model_impl in ("auto", "native", "transformers")
        self._check("model_impl", known_impl, "auto, native or transformers")
        if root := self.allowed_local_media_path:
            self._check("allowed_local_media_path", Path(root).expanduser().is_dir(), "a folder")
        for kind, limit in (self.limit_mm_per_prompt or {}).items():
            # Scripts turn other modalities off with a 0, which is what they get.
            self._check("limit_mm_per_prompt", kind == "image" or limit == 0, "like {'image': 4}")
            check_int("limit_mm_per_prompt", limit, 0)

    @property
    def wants_graphs(self) -> bool:
        """On a GPU. Graphs that hold NCCL's collectives have to be asked for."""
        if self.enforce_eager is None:
            return self.tensor_parallel_size == 1
        return not self.enforce_eager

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

    @property
    def image_limits(self) -> ImageLimits:
        root = self.allowed_local_media_path
        return ImageLimits(
            max_pixels=self.max_image_pixels,
            max_bytes=self.max_image_bytes,
            local_root=Path(root).expanduser().resolve() if root else None,
        )

    def _check(self, name: str, holds: object, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}.")
