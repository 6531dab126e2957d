"""Everything about an engine but its weights. Making a blueprint checks the options."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from foveate.models.config import Config
from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles
from foveate.models.parallel import Ranks
from foveate.models.registry import read_model_config
from foveate.processors.chat import given_template
from foveate.processors.processor import Processor, ProcessorSettings, PromptProcessor
from foveate.processors.registry import load_family_processor
from foveate.workers.batcher import Batcher
from foveate.workers.batching import Batching
from foveate.workers.detokenizer import TokenTexts
from foveate.workers.engine import ThreadedEngine
from foveate.workers.intake import Intake
from foveate.workers.loading import Loaded, open_checkpoint
from foveate.workers.machine import usable_cores
from foveate.workers.memory import check_context, plan_cache
from foveate.workers.options import GIB, EngineOptions
from foveate.workers.sampling_params import default_sampling_params
from foveate.workers.scheduler import Scheduler, SchedulerConfig
from foveate.workers.step import Executor

# By device. On a CPU a tile takes about a second, for which every running answer waits.
_TOKENS_A_STEP = {"cpu": 1024, "cuda": 8192}
_TILES_A_STEP = {"cpu": 1, "cuda": 32}  # for each rank
_LOOK_AHEAD_BYTES = {"cpu": GIB // 16, "cuda": GIB}


class Blueprint(ABC):
    config_summary = ""  # what every rank must have read too

    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        self.options, self.checkpoint = options, open_checkpoint(options, files)
        self._generation: Config = self.checkpoint.read("generation_config.json", required=False)
        self.default_params = default_sampling_params(self._generation)

    @abstractmethod
    def prompt_processor(self) -> PromptProcessor:
        """For the longest context that the options allow. An engine's may turn out shorter."""

    @abstractmethod
    def engine(self, executor: Executor, loaded: Sequence[Loaded]) -> ThreadedEngine:
        """`loaded` has an entry for each rank."""

    def _settings(self, max_model_len: int, vocab_size: int) -> ProcessorSettings:
        options = self.options
        return ProcessorSettings(
            max_model_len=max_model_len,
            vocab_size=vocab_size,
            detail=options.detail,
            mm_processor_kwargs=options.mm_processor_kwargs or {},
            max_images=(options.limit_mm_per_prompt or {}).get("image"),
            image_limits=options.image_limits,
            chat_template=given_template(options.chat_template),
        )

    def _assemble(
        self, processor: PromptProcessor, batcher: Batching, device_type: str
    ) -> ThreadedEngine:
        options, threads = self.options, max(2, min(usable_cores(), 16))
        intake = Intake(threads, options.max_num_seqs + threads, _LOOK_AHEAD_BYTES[device_type])
        return ThreadedEngine(
            processor, batcher, intake, self.default_params, options.seed, options.max_logprobs
        )


class NativeBlueprint(Blueprint):
    def __init__(self, options: EngineOptions, files: ModelFiles) -> None:
        super().__init__(options, files)
        checkpoint = self.checkpoint
        config = read_model_config(checkpoint)
        self._decoder, self.config_summary = config.decoder, repr(config)
        check_context(options, self._decoder.max_positions)
        self._check_ranks()
        self._family = load_family_processor(checkpoint, config)
        # Publishers disagree with themselves on where an answer ends, so several sources count.
        stated = self._generation.ids("eos_token_id") | checkpoint.config.ids("eos_token_id")
        self._eos_ids = self._family.eos_ids | (stated or self._decoder.eos_ids)
        checkpoint.check_overrides()
        self.prompt_processor()

    def prompt_processor(self) -> PromptProcessor:
        return self.processor(self.options.max_model_len or self._decoder.max_positions)

    def processor(self, max_model_len: int) -> Processor:
        return Processor(self._family, self._settings(max_model_len, self._decoder.vocab_size))

    def engine(self, executor: Executor, loaded: Sequence[Loaded]) -> ThreadedEngine:
        options, decoder, device_type = self.options, self._decoder, loaded[0].device_type
        tightest = min((rank.room for rank in loaded if rank.room), key=lambda room: room.blocks)
        plan = plan_cache(options, decoder, tightest)
        config = SchedulerConfig(
            blocks=plan.blocks,
            block_size=options.tokens_a_block,
            max_seqs=options.max_num_seqs,
            max_tokens=options.max_num_batched_tokens or _TOKENS_A_STEP[device_type],
            max_tiles=options.max_num_batched_tiles or _TILES_A_STEP[device_type] * len(loaded),
            prefix_caching=options.enable_prefix_caching is not False,
            tile_cache_bytes=options.tile_cache_bytes,
            rope_switch=decoder.rope.switch,
            bytes_per_row=decoder.hidden * loaded[0].dtype.itemsize,
        )
        texts = TokenTexts(self._family.tokenizer)
        batcher = Batcher(Scheduler(config), executor, texts, self._eos_ids, plan.max_model_len)
        return self._assemble(self.processor(plan.max_model_len), batcher, device_type)

    def _check_ranks(self) -> None:
        size, attention = self.options.tensor_parallel_size, self._decoder.attention
        shares = (attention.own_heads(Ranks(rank, size)) for rank in range(size))
        if not all(own.stop > own.start for own in shares):
            raise ModelError(
                f"tensor_parallel_size={size} would leave a rank with none of this model's "
                f"{attention.heads} attention heads: lower it."
            )
