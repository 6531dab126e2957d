"""Estimates a rank's memory use on the transformers backend, for a single request."""

import logging
from functools import cached_property
from typing import NamedTuple

from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles
from foveate.models.footprint import Footprint, stored_dtype
from foveate.models.hf_backend.int8 import decoder_layers
from foveate.models.hf_backend.model import decoder_value, model_class, read_config
from foveate.models.hf_backend.structure import on_meta_device
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.estimate import MemoryEstimate, MemoryEstimator
from foveate.workers.memory.hardware import Hardware

logger = logging.getLogger(__name__)

# These options are refused when set, unless the value turns the feature off.
_NATIVE_ONLY = (
    "block_size",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tiles",
    "max_num_batched_tokens",
    "mm_processor_cache_gb",
)


class _ParameterCount(NamedTuple):
    parameters: int
    quantizable: int


class TransformersMemoryEstimator(MemoryEstimator):
    is_paged = False

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        self.config = read_config(files, options.hf_overrides)
        _check_options(options)
        limit = decoder_value(self.config, "max_position_embeddings") or options.max_model_len
        if limit is None:
            raise ModelError("This model's config does not state its context: give max_model_len.")
        self.max_positions: int = limit
        self._files = files

    def estimate(
        self, options: EngineOptions, hardware: Hardware, tp_group: TPGroup
    ) -> MemoryEstimate:
        size = hardware.dtype(options).itemsize
        saved = self._count.quantizable * (size - 1) if options.quantization else 0
        weights = self._count.parameters * size // tp_group.size - saved
        mlp = 3 * self._size("intermediate_size") // tp_group.size
        prefill = (5 * self._size("hidden_size") + mlp) * size
        # The model is loaded whole and quantized afterwards, so loading needs the saved bytes.
        return MemoryEstimate(
            Footprint(weights, saved), self._kv_values_per_token() * size // tp_group.size, prefill
        )

    def _kv_values_per_token(self) -> int:
        """Windowed and recurrent layers are left out, since they do not grow with the context."""
        kinds = decoder_value(self.config, "layer_types")
        layers = list(kinds).count("full_attention") if kinds else self._size("num_hidden_layers")
        heads = self._size("num_attention_heads")
        head_size = self._size("head_dim") or self._size("hidden_size") // max(heads, 1)
        return 2 * layers * (self._size("num_key_value_heads") or heads) * head_size

    def _size(self, key: str) -> int:
        value = decoder_value(self.config, key)
        return value if isinstance(value, int) else 0

    @cached_property
    def _count(self) -> _ParameterCount:
        loader = model_class(self._files, self.config)
        try:
            model = on_meta_device(loader, self.config)
            layers = [model.get_submodule(name) for name in decoder_layers(model)]
        except Exception as error:  # a checkpoint's own code may compute while it builds the model
            logger.debug("%s cannot be built without weights: %r", loader.__name__, error)
            size = stored_dtype(Checkpoint(self._files.folder)).itemsize
            return _ParameterCount(self._files.weight_bytes // size, 0)
        return _ParameterCount(
            model.num_parameters(), sum(layer.weight.numel() for layer in layers)
        )


def _check_options(options: EngineOptions) -> None:
    is_sharded = options.tensor_parallel_size > 1
    is_requested = {
        **{name: getattr(options, name) for name in _NATIVE_ONLY},
        "detail='low'": options.detail == "low",
        f"kv_cache_dtype={options.kv_cache_dtype!r}": options.kv_cache_dtype != "auto",
        "LoRA adapters": options.lora_config,
        "enforce_eager=False": options.enforce_eager is False,
        f"quantization={options.quantization!r}": options.quantization not in (None, "int8"),
        "quantization with several ranks": options.quantization and is_sharded,
    }
    if refused := [feature for feature, requested in is_requested.items() if requested]:
        raise ModelError(
            f"This model runs through transformers, which cannot honour {', '.join(refused)}: "
            "leave that out. max_num_seqs and max_model_len bound its memory."
        )
