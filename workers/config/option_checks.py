"""The checks of those engine options that a type and a range cannot describe."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveate.workers.config.checks import check_choice, check_int, invalid

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}
_SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def check_model(name: str, value: object) -> str:
    if not (isinstance(value, str) and value):
        raise invalid(name, "a hub id or a folder", value)
    return value


def check_model_impl(name: str, value: object) -> Any:
    impl = "native" if value == "vllm" else value
    return check_choice(name, impl, ("auto", "native", "transformers_tower", "transformers"))


def check_image_limit(name: str, value: object) -> object:
    # vLLM scripts turn other modalities off with a 0, and here they are always off.
    known = ("image", "video")
    if not isinstance(value, Mapping) or any(value[key] != 0 for key in value if key not in known):
        raise invalid(name, "a dict like {'image': 4, 'video': 1}", value)
    for limit in value.values():
        check_int(name, limit, 0)
    return value


def check_device(name: str, value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value)):
        raise invalid(name, "auto, cpu, cuda or cuda:N", str(value))
    return str(value)


def check_dtype(name: str, value: object) -> Any:
    dtype = str(value).removeprefix("torch.")
    return check_choice(name, _DTYPE_ALIASES.get(dtype, dtype), _DTYPES)


def check_kv_cache_dtype(name: str, value: object) -> Any:
    return check_choice(name, "fp8" if value == "fp8_e4m3" else value, ("auto", "fp8"))


def check_context_length(name: str, value: object) -> int | None:
    if value in ("auto", -1, "-1"):
        return None
    match = re.fullmatch(r"(\d+)([kKmM]?)", str(value))
    return check_int(name, int(match[1]) * _SUFFIXES[match[2]] if match else value, 1)


def check_folder(name: str, value: object) -> str:
    if not isinstance(value, str) or not Path(value).expanduser().is_dir():
        raise invalid(name, "a folder", value)
    return value
