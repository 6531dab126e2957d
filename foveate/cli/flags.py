"""The flags that commands share: the Python options, with hyphens."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from foveate.workers.options import DEFAULT_MODEL

Values = dict[str, Any]


class Flag(NamedTuple):
    kind: Any  # `dict` is typed as JSON
    help: str
    default: object = None  # None leaves the choice to the engine


ENGINE_FLAGS = {
    "model": Flag(str, "A hub id or a folder.", DEFAULT_MODEL),
    "revision": Flag(str, "A branch, tag or commit on the hub."),
    "download_dir": Flag(str, "Where to keep downloads, in place of the Hugging Face cache."),
    "hf_overrides": Flag(dict, "Values that replace those in config.json."),
    "trust_remote_code": Flag(bool, "Allow the checkpoint's own code to run."),
    "model_impl": Flag(str, "auto, native or transformers, which is slower and runs more models."),
    "chat_template": Flag(str, "A Jinja template, or its file, in place of the checkpoint's."),
    "detail": Flag(str, "low: the fewest tiles. high: the publisher's. auto: high if it fits."),
    "mm_processor_kwargs": Flag(dict, "The model's own tiling options."),
    "limit_mm_per_prompt": Flag(dict, 'The most images in a prompt, as {"image": 4}.'),
    "max_image_pixels": Flag(int, "Larger images are refused."),
    "max_image_bytes": Flag(int, "Larger image files are refused."),
    "device": Flag(str, "auto, cpu, cuda or cuda:N."),
    "dtype": Flag(str, "auto, float32, bfloat16 or float16."),
    "tensor_parallel_size": Flag(int, "Devices that share one copy of the model."),
    "placement_timeout": Flag(float, "Seconds to wait for those devices."),
    "num_threads": Flag(int, "CPU threads for the model."),
    "max_model_len": Flag(int, "The most tokens in a prompt and its answer."),
    "max_num_seqs": Flag(int, "The most answers in progress."),
    "max_num_batched_tokens": Flag(int, "The most tokens in a step."),
    "max_num_batched_tiles": Flag(int, "The most tiles encoded in a step."),
    "gpu_memory_utilization": Flag(float, "The share of the GPU's memory to use."),
    "kv_cache_memory_bytes": Flag(int, "The size of the KV cache."),
    "block_size": Flag(int, "Tokens in a block of the KV cache."),
    "enable_prefix_caching": Flag(bool, "Reuse the start that prompts share."),
    "mm_processor_cache_gb": Flag(float, "GiB of encoded tiles to keep."),
}

SAMPLING_FLAGS = {
    "max_tokens": Flag(int, "Cut an answer off here. By default it runs to its end."),
    "min_tokens": Flag(int, "Do not let an answer end sooner."),
    "temperature": Flag(float, "0 is greedy, which is the default of most checkpoints."),
    "top_p": Flag(float, "Sample from the best tokens that make up this probability."),
    "top_k": Flag(int, "Sample from this many best tokens."),
    "min_p": Flag(float, "Drop tokens below this share of the best one's probability."),
    "presence_penalty": Flag(float, "Lower the tokens that the answer already has."),
    "frequency_penalty": Flag(float, "Lower tokens by how often the answer has them."),
    "repetition_penalty": Flag(float, "Above 1, lower the tokens of the prompt and answer."),
    "seed": Flag(int, "The seed for sampling."),
    "stop": Flag(list[str], "End before this text. May be repeated."),
    "stop_token_ids": Flag(list[int], "End at this token. May be repeated."),
    "logit_bias": Flag(dict, "What to add to the logits, by token id."),
    "ignore_eos": Flag(bool, "Go on past the model's stop token."),
    "skip_special_tokens": Flag(bool, "Leave special tokens out of the text."),
}

_SOURCE_NAMES = ("revision", "download_dir", "hf_overrides", "trust_remote_code", "model_impl")
_GROUPS = {
    "engine": ENGINE_FLAGS,
    "sampling": SAMPLING_FLAGS,
    "source": {name: ENGINE_FLAGS[name] for name in _SOURCE_NAMES},
}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that names a group by its flags, and passes those as a dict."""
    own = inspect.signature(command).parameters
    groups = {group: flags for group, flags in _GROUPS.items() if group in own}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for group, flags in groups.items():
            given = {name: values.pop(name) for name in flags}
            values[group] = {
                name: _from_json(name, value) if flags[name].kind is dict else value
                for name, value in given.items()
                if value is not None
            }
        command(**values)

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    for group, flags in groups.items():
        parameters += [_parameter(name, flag, group.title()) for name, flag in flags.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, flag: Flag, panel: str) -> inspect.Parameter:
    is_json = flag.kind is dict
    option = typer.Option(
        help=flag.help, rich_help_panel=panel, metavar="JSON" if is_json else None
    )
    annotation: Any = Annotated[(str if is_json else flag.kind) | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=annotation
    )


def _from_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        flag = name.replace("_", "-")
        raise ValueError(f"--{flag} must be JSON, such as '{{\"key\": 1}}' ({error}).") from None
