"""Reads a checkpoint's generation config, and classifies every key that transformers has."""

import logging
from collections.abc import Mapping
from typing import Any

from foveate.models.errors import ModelError
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.workers.config.declaration import declared_options
from foveate.workers.config.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"
_TOP_K_WHEN_SAMPLING = 50  # transformers' default

_SAME_NAME = [entry for entry in declared_options(SamplingParams) if entry.in_generation_config]
_DEFAULT_KEYS = (
    *(entry.name for entry in _SAME_NAME),
    *("do_sample", "temperature", "max_new_tokens", "min_new_tokens", "stop_strings"),
)
# `GenerationRules` applies these to every request.
_RULE_KEYS = (
    *("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("min_length", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
# Each with the values that turn it off, apart from null.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "assistant_ensemble_weight": (),
    "constraints": (),
    "dola_layers": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "max_length": (20,),  # the default, which earlier releases of transformers wrote out
    "max_time": (),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "top_h": (),
    "typical_p": (1,),
    "watermarking_config": (),
}
_NO_EFFECT = (
    # Only beam search reads these, and `num_beams` gets the warning.
    *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
    # Speculative decoding, which gives the same tokens.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("prompt_lookup_num_tokens", "speculation_type", "target_lookbehind", "use_mtp"),
    # How `generate` runs, and what else it returns.
    *("cache_config", "cache_implementation", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "continuous_batching_config", "disable_compile"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("renormalize_logits", "return_dict_in_generate"),
)
# The engine decides these itself, so the transformers backend hides them from `generate`.
ENGINE_KEYS = frozenset((*_DEFAULT_KEYS, *_RULE_KEYS, *_UNSUPPORTED, *_NO_EFFECT, "eos_token_id"))
KNOWN_KEYS = ENGINE_KEYS | {
    *("bos_token_id", "decoder_start_token_id", "pad_token_id", "use_cache"),
    *("_commit_hash", "_from_model_config", "_original_object_hash", "transformers_version"),
}


def read_generation_config(checkpoint: Checkpoint) -> Config:
    """Warns of keys that are not applied. As in transformers, config.json is only a fallback."""
    if (checkpoint.folder / GENERATION_FILE).is_file():
        generation = checkpoint.read(GENERATION_FILE)
    else:
        generation = _from_model_config(checkpoint.read("config.json"))
    _warn_of_unapplied_keys(generation)
    return generation


def default_sampling_params(generation: Config) -> SamplingParams:
    """As in transformers, decoding is greedy without `do_sample`."""
    values: dict[str, Any] = {e.name: generation.get(e.name, e.default) for e in _SAME_NAME}
    values["temperature"] = 0
    if generation.get("do_sample", False):
        values["temperature"] = generation.get("temperature", 1.0)
        values["top_k"] = generation.get("top_k", _TOP_K_WHEN_SAMPLING)
    max_tokens = generation.optional("max_new_tokens", int)
    min_tokens = generation.get("min_new_tokens", 0)
    try:
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=min(min_tokens, max_tokens or min_tokens),
            stop=generation.values.get("stop_strings"),
            **values,
        )
    except ValueError as error:
        raise ModelError(f"Correct the sampling settings in {generation.source}: {error}") from None


def _from_model_config(config: Config) -> Config:
    sections = (config.values.get(name) for name in ("decoder", "generator", "text_config"))
    decoder = next((section for section in sections if section and isinstance(section, dict)), {})
    values = {
        key: value
        for section in (decoder, config.values)
        for key, value in section.items()
        if key in KNOWN_KEYS and value is not None
    }
    return Config(values, config.source)


def _warn_of_unapplied_keys(generation: Config) -> None:
    values = {key: value for key, value in generation.values.items() if value is not None}
    if "max_new_tokens" in values:
        values.pop("max_length", None)  # transformers ignores it too
    unsupported = [key for key, off in _UNSUPPORTED.items() if values.get(key) not in (None, *off)]
    if values.get("cache_implementation") == "quantized":
        unsupported.append("cache_implementation")
    if unsupported:
        logger.warning(
            "%s sets %s, which Foveate does not apply, so answers may differ from transformers'.",
            generation.source,
            ", ".join(f"{key}={values[key]!r:.80}" for key in unsupported),
        )
    if values.get("min_p") and generation.get("top_p", 1.0) < 1:
        logger.warning(
            "%s sets both min_p and top_p. Foveate applies min_p first, as vLLM does, so it may "
            "sample from fewer tokens than transformers.",
            generation.source,
        )
    if unknown := sorted(values.keys() - KNOWN_KEYS):
        logger.warning(
            "%s has keys that Foveate does not know, and does not apply: %s.",
            generation.source,
            ", ".join(map(repr, unknown)),
        )
