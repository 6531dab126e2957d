"""Keys that no family needs to read. A family declares its own with `Config.ignore`."""

from collections.abc import Mapping

# In any file, at any depth. `*` matches any text.
_LABELS = ("_*", "*_version", "architectures", "auto_map", "model_type", "name_or_path")
_TRAINING = (
    *("*dropout", "*_pdrop", "drop_path_rate", "gradient_checkpointing", "ignore_index"),
    *("initializer_*", "neftune_noise_alpha", "pretraining_tp", "tf_legacy_loss", "unsloth_*"),
)
_EXECUTION = (
    *("attn_implementation", "chunk_size_feed_forward", "dtype", "output_attentions"),
    *("output_hidden_states", "output_scores", "return_dict*", "torch_dtype", "torchscript"),
    *("transformers.js_config", "use_bfloat16", "use_cache", "use_flash_attn"),
)
_OTHER_TASKS = ("finetuning_task", "id2label", "is_decoder", "label2id", "problem_type")
# The tokenizer decides these. A tower has no head to tie, and a decoder reads its own key.
_TOKENS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "tie_word_embeddings"),
    *("tokenizer_class", "vocab_size"),
)
# Images are always converted to RGB, and tiles are never padded into a batch.
_IMAGE_PROCESSOR = (
    *("data_format", "device", "disable_grouping", "do_convert_rgb", "image_processor_type"),
    *("input_data_format", "processor_class", "return_tensors", "video_processor"),
)
# transformers builds the tokenizer from these, or they concern padding and truncation.
_TOKENIZER = (
    *("*_token", "*_tokens", "add_prefix_space", "added_tokens_decoder", "backend", "errors"),
    *("do_lower_case", "from_slow", "is_local", "legacy", "local_files_only", "sp_model_kwargs"),
    *("*_file", "trim_offsets", "use_default_system_prompt", "use_fast", "model_input_names"),
    *("*max_length", "pad_to*", "padding*", "stride", "truncation*"),
    "clean_up_tokenization_spaces",  # transformers ignores it for BPE, which all families use
    *("processor_class", "tokenizer_class", "vocab_size"),
)

# The files whose keys are checked. The chat template is read on first use.
HARMLESS_KEYS: Mapping[str, tuple[str, ...]] = {
    "config.json": (*_LABELS, *_TRAINING, *_EXECUTION, *_OTHER_TASKS, *_TOKENS),
    "preprocessor_config.json": (*_LABELS, *_IMAGE_PROCESSOR),
    "processor_config.json": (*_LABELS, *_IMAGE_PROCESSOR, "chat_template"),
    "tokenizer_config.json": (*_LABELS, *_TOKENIZER, "chat_template"),
}

# Harmless at these values, which transformers 4 wrote into every config.
NEUTRAL_VALUES: Mapping[str, object] = {
    "add_cross_attention": False,
    "diversity_penalty": 0.0,
    "do_sample": False,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "is_encoder_decoder": False,
    "length_penalty": 1.0,
    "max_length": 20,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "remove_invalid_values": False,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "tie_encoder_decoder": False,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
}
