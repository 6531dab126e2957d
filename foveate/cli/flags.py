"""The flags that commands share: the Python options, with hyphens."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from foveate.workers.config.options import DEFAULT_MODEL

Values = dict[str, Any]


class Flag(NamedTuple):
    kind: Any  # `dict` is typed as JSON
    help: str  # without it, the flag is hidden
    default: object = None  # None leaves the choice to the engine
    aliases: tuple[str, ...] = ()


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
    "quantization": Flag(str, "int8: the decoder's weights in half the memory.", aliases=("-q",)),
    "enforce_eager": Flag(bool, "Capture no CUDA graphs. With several devices, the default."),
    "tensor_parallel_size": Flag(
        int, "Devices that share one copy of the model.", aliases=("-tp",)
    ),
    "placement_timeout": Flag(float, "Seconds to wait for those devices."),
    "num_threads": Flag(int, "CPU threads for the model."),
    "max_model_len": Flag(str, "The most tokens in a prompt and its answer, such as 8192 or 8K."),
    "max_num_seqs": Flag(int, "The most answers in progress."),
    "max_num_batched_tokens": Flag(int, "The most tokens in a step."),
    "max_num_batched_tiles": Flag(int, "The most tiles encoded in a step."),
    "gpu_memory_utilization": Flag(float, "How much of the model's GPU memory to plan with."),
    "gpu_share": Flag(float, "The part of a GPU that is this model's, where models share one."),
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
    "structured_outputs": Flag(dict, 'The form of the answer, as {"choice": ["yes", "no"]}.'),
    "response_format": Flag(dict, "The same, as OpenAI's API states it."),
    "ignore_eos": Flag(bool, "Go on past the model's stop token."),
    "skip_special_tokens": Flag(bool, "Leave special tokens out of the text."),
}

HTTP_FLAGS = {
    "host": Flag(str, "The address to listen on.", "127.0.0.1"),
    "port": Flag(int, "The port to listen on.", 8000),
    "root_path": Flag(str, "The prefix under which a proxy shows this server."),
    "ssl_keyfile": Flag(str, "The private key, for HTTPS."),
    "ssl_certfile": Flag(str, "Its certificate."),
}

SERVER_FLAGS = {
    "api_key": Flag(list[str], "Require this key. May be repeated. FOVEATE_API_KEY is safer."),
    "allowed_origins": Flag(list[str], "A site whose pages may call the API. May be repeated."),
    "allowed_media_domains": Flag(list[str], "Fetch images only from here. May be repeated."),
    "allowed_media_networks": Flag(list[str], "A private network, as 10.0.0.0/8, to fetch from."),
    "trust_request_chat_template": Flag(bool, "Let requests bring a chat template."),
    "trust_request_mm_kwargs": Flag(bool, "Pass mm_processor_kwargs to a model's own processor."),
    "max_request_bytes": Flag(int, "The largest body, and the most that a request may download."),
    "max_queued_bytes": Flag(int, "The size of a model's unfinished requests. Then comes 429."),
    "max_n": Flag(int, "The most answers to one request."),
    "media_timeout": Flag(float, "Seconds to fetch an image."),
    "start_timeout": Flag(float, "Seconds that a request waits for a model with no replica."),
    "shutdown_timeout": Flag(float, "Seconds for running answers to finish, after SIGTERM."),
}

REPLICA_FLAGS = {
    "served_model_name": Flag(list[str], "The model's name in requests. May be repeated."),
    "replicas": Flag(
        str,
        "Copies of each model, or a range such as 0:4.",
        aliases=("--data-parallel-size", "-dp"),
    ),
    "num_cpus": Flag(float, "CPUs that each replica reserves on a cluster."),
    "max_num_queued_reqs": Flag(int, "The most unfinished requests of a model. Then comes 429."),
}

_SERVED_ENGINE_FLAGS = ENGINE_FLAGS | {
    "model": Flag(str, ""),
    "allowed_local_media_path": Flag(str, "A folder from which file:// URLs may be read."),
    "seed": Flag(int, "Seeds the requests that bring no seed. By default it is random."),
    "max_logprobs": Flag(int, "The most top_logprobs that a request may ask for."),
}

# vLLM's, so that its command lines carry over. The engine's options say what each comes to.
_UNNEEDED_FLAGS = {
    **dict.fromkeys(("enable_chunked_prefill", "enable_prompt_tokens_details"), Flag(bool, "")),
    **dict.fromkeys(("swap_space", "distributed_executor_backend", "tokenizer"), Flag(str, "")),
    **dict.fromkeys(("generation_config", "kv_cache_dtype", "load_format"), Flag(str, "")),
    **dict.fromkeys(("scheduling_policy", "tokenizer_mode"), Flag(str, "")),
    "chat_template_content_format": Flag(str, ""),
    **dict.fromkeys(("disable_custom_all_reduce", "disable_log_stats"), Flag(bool, "")),
    "pipeline_parallel_size": Flag(int, "", aliases=("-pp",)),
}

_SOURCE_NAMES = ("revision", "download_dir", "hf_overrides", "trust_remote_code", "model_impl")
_NOT_PLANNED = (
    *("model", "chat_template", "limit_mm_per_prompt", "max_image_bytes", "placement_timeout"),
    *("num_threads", "enable_prefix_caching"),
)
_GROUPS = {
    "engine": ENGINE_FLAGS,
    "sampling": SAMPLING_FLAGS,
    "http": HTTP_FLAGS,
    "server": SERVER_FLAGS,
    "replicas": REPLICA_FLAGS,
    "served_engine": _SERVED_ENGINE_FLAGS,
    "planned_engine": {n: flag for n, flag in ENGINE_FLAGS.items() if n not in _NOT_PLANNED},
    "unneeded": _UNNEEDED_FLAGS,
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
        panel = "HTTP" if group == "http" else group.rpartition("_")[2].title()
        parameters += [_parameter(name, flag, panel) for name, flag in flags.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, flag: Flag, panel: str) -> inspect.Parameter:
    is_json = flag.kind is dict
    names = (f"--{name.replace('_', '-')}", *flag.aliases) if flag.aliases else ()
    option = typer.Option(
        *names,
        help=flag.help,
        hidden=not flag.help,
        rich_help_panel=panel,
        metavar="JSON" if is_json else None,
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
