"""Loads a tokenizer with the `tokenizers` library alone: transformers takes seconds to import.

It does so only where the result is transformers' own. Anything unusual is left to transformers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from foveate.models.loading.checkpoint import Checkpoint

_STANDARD_NAMES = tuple(f"{n}_token" for n in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# Keys of tokenizer_config.json with which transformers changes or replaces tokenizer.json.
_MODIFYING_KEYS = (
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "gguf_file",
    "init_inputs",
    "merges",
    "post_processor",
    "split_special_tokens",
    "vocab",
)
_END_OF_TEXT = "<|endoftext|>"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks count as letters.
_QWEN35_WORDS = _QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)
_BPE_OPTIONS = (
    *("byte_fallback", "continuing_subword_prefix", "dropout", "end_of_word_suffix"),
    *("fuse_unk", "ignore_merges", "unk_token"),
)


def _use_gpt2_pipeline(backend: Any, add_prefix_space: bool) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()


def _use_qwen_pipeline(words: str, backend: Any, add_prefix_space: bool) -> None:
    to_words = pre_tokenizers.Split(Regex(words), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])
    backend.decoder = decoders.ByteLevel()


def _use_gemma_pipeline(backend: Any, add_prefix_space: bool) -> None:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = decoders.Sequence(steps)


@dataclass(frozen=True, slots=True)
class _TokenizerClass:
    """What one of transformers' classes does to tokenizer.json."""

    replace_pipeline: Callable[[Any, bool], None] | None = None
    default_tokens: Mapping[str, str] = field(default_factory=dict)
    falls_back_to_bytes: bool = False  # its BPE model's only option
    resets_special_tokens: bool = False


_AS_STORED = _TokenizerClass()
_GPT2 = _TokenizerClass(
    _use_gpt2_pipeline, dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)
)
_QWEN_TOKENS = dict.fromkeys(("eos_token", "pad_token", "unk_token"), _END_OF_TEXT)
_QWEN2 = _TokenizerClass(
    partial(_use_qwen_pipeline, _QWEN2_WORDS), _QWEN_TOKENS, resets_special_tokens=True
)
_QWEN35 = _TokenizerClass(partial(_use_qwen_pipeline, _QWEN35_WORDS), _QWEN_TOKENS)
_GEMMA = _TokenizerClass(
    _use_gemma_pipeline,
    {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "mask", "pad", "unk")},
    falls_back_to_bytes=True,
)
_GENERIC = {"TokenizersBackend": _AS_STORED, "PreTrainedTokenizer": _AS_STORED}
# AutoTokenizer's choice, by model type and then by the class that tokenizer_config.json names.
_AUTO_CLASSES: dict[str, dict[str, _TokenizerClass]] = {
    "gemma3": {**_GENERIC, "GemmaTokenizer": _GEMMA},
    "idefics3": {**_GENERIC, "GPT2Tokenizer": _GPT2},
    "llava_next": {**_GENERIC, "LlamaTokenizer": _AS_STORED},
    "smolvlm": {**_GENERIC, "GPT2Tokenizer": _AS_STORED},
    **{
        model_type: {**_GENERIC, "Qwen2Tokenizer": _QWEN2}
        for model_type in ("internvl", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
    },
    **{
        model_type: dict.fromkeys((*_GENERIC, "Qwen2Tokenizer", "Qwen3_5Tokenizer"), _QWEN35)
        for model_type in ("qwen3_5", "qwen3_5_moe")
    },
}


class StoredTokenizer:
    """The part of a transformers tokenizer's interface that `Tokenizer` uses."""

    def __init__(
        self, backend: Any, named: dict[str, str], extra: Sequence[str], chat_template: str | None
    ) -> None:
        self.backend_tokenizer = backend
        self.special_tokens_map = named
        self.chat_template = chat_template
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.all_special_ids = [backend.token_to_id(token) for token in (*named.values(), *extra)]
        self.bos_token_id = self._id_of_named("bos_token")
        self.eos_token_id = self._id_of_named("eos_token")
        self.pad_token_id = self._id_of_named("pad_token")
        self.get_vocab = backend.get_vocab
        self.convert_tokens_to_ids = backend.token_to_id
        self.convert_ids_to_tokens = backend.id_to_token

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool, verbose: bool = False) -> Any:
        # Only the batch methods release the GIL.
        batch = self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return batch[0].ids

    def decode(self, token_ids: Sequence[int], clean_up_tokenization_spaces: bool = False) -> Any:
        return self.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    def _id_of_named(self, name: str) -> Any:
        token = self.special_tokens_map.get(name)
        return None if token is None else self.backend_tokenizer.token_to_id(token)


def load_stored_tokenizer(checkpoint: Checkpoint, as_stored: bool) -> StoredTokenizer | None:
    """None if only transformers can load it. `as_stored` is as for `load_tokenizer`."""
    settings = checkpoint.read("tokenizer_config.json", required=False).values
    chosen = _AS_STORED if as_stored else _auto_class(checkpoint, settings)
    if chosen is None or "AutoTokenizer" in checkpoint.classes or _is_unusual(checkpoint, settings):
        return None
    try:
        backend = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        named, extra = _special_tokens(settings, chosen)
        template = _chat_template(checkpoint, settings)
    except Exception:  # `tokenizers` raises no narrower type. transformers will name the fault.
        return None
    if backend.padding or not _has_tokens(backend, settings, [*named.values(), *extra], chosen):
        return None
    if chosen.replace_pipeline:
        if not _has_same_model(backend.model, chosen, named.get("unk_token")):
            return None
        chosen.replace_pipeline(backend, bool(settings.get("add_prefix_space")))
    backend.no_truncation()
    return StoredTokenizer(backend, named, extra, template)


def _auto_class(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> _TokenizerClass | None:
    if any(ref.role == "AutoTokenizer" for ref in checkpoint.code_references(native=True)):
        return _AS_STORED
    model_type = checkpoint.read("config.json").values.get("model_type")  # without hf_overrides
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    return _AUTO_CLASSES.get(str(model_type), {}).get(name)


def _is_unusual(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> bool:
    other_files = ["additional_chat_templates"]
    if "added_tokens_decoder" not in settings:  # only then does transformers read these
        other_files += ["added_tokens.json", "special_tokens_map.json"]
    return (
        any(settings.get(key) for key in _MODIFYING_KEYS)
        or any((checkpoint.folder / name).exists() for name in other_files)
        or not isinstance(settings.get("chat_template"), str | None)
    )


def _special_tokens(
    settings: Mapping[str, Any], chosen: _TokenizerClass
) -> tuple[dict[str, str], list[str]]:
    """The named special tokens, and the others."""
    named: dict[str, Any] = dict(chosen.default_tokens)
    for key, value in settings.items():
        if key in _STANDARD_NAMES or (key.endswith("_token") and isinstance(value, str | dict)):
            named[key] = value
    named |= settings.get("model_specific_special_tokens") or {}
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        named |= extra
    if isinstance(extra, dict) or not extra:
        extra = settings.get("additional_special_tokens") or []
    return {name: token for name, token in named.items() if token is not None}, list(extra)


def _chat_template(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str | None:
    path = checkpoint.folder / "chat_template.jinja"
    return path.read_text(encoding="utf-8") if path.is_file() else settings.get("chat_template")


def _has_tokens(
    backend: Any, settings: Mapping[str, Any], special: Sequence[object], chosen: _TokenizerClass
) -> bool:
    """Whether transformers would add no token to tokenizer.json's, and change none."""
    added = {str(n): t.__getstate__() for n, t in backend.get_added_tokens_decoder().items()}
    if settings.get("added_tokens_decoder", added) != added:
        return False
    by_content = {token["content"]: token for token in added.values()}
    if not all(isinstance(token, str) and token in by_content for token in special):
        return False
    return not chosen.resets_special_tokens or all(
        by_content[token] == AddedToken(str(token), special=True).__getstate__()
        for token in special
    )


def _has_same_model(model: Any, chosen: _TokenizerClass, unk_token: str | None) -> bool:
    """Whether the class, which keeps only the vocabulary and the merges, builds this model."""
    if not isinstance(model, models.BPE):
        return False
    options = {name: value for name in _BPE_OPTIONS if (value := getattr(model, name))}
    with_bytes = {"byte_fallback": True, "fuse_unk": True, "unk_token": unk_token}
    return options == (with_bytes if chosen.falls_back_to_bytes else {})
