"""The callable class for `ds.map_batches`: appends the model's answers to a batch of images."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from foveate.cluster.data.row_parser import ROW_OPTIONS, RowParser
from foveate.cluster.data.stages import AnswerOptions, Predict, add_stages
from foveate.cluster.embedded import is_ray_initialized
from foveate.cluster.ray_compat import in_worker, split_blocks
from foveate.workers.config.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.config.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ray.data import Dataset

logger = logging.getLogger(__name__)

_ANSWER_OPTIONS = ("choices", "json_schema", "outage_timeout")
_CALLS_BEFORE_ADVICE = 2


class LLMImagePredictor:
    """Generates text for each row's images. It also accepts all of `LLM`'s options.

    `prompt` applies to every row, and `prompt_template` fills in each `{column}`. Without them,
    each row's input comes from `messages_column` or `prompt_column`, which default to `messages`
    and `prompt`. `sampling_params` is a `SamplingParams`, or a dict of fields that override the
    checkpoint's defaults. A column of that name overrides it for each row. `choices` and
    `json_schema` add typed columns. With `id_column`, each row is seeded by its id. With
    `page_column`, a row stands for that page of its document.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        prompt: str | None = None,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        image_column: str | Literal[False] | None = None,
        prompt_column: str | None = None,
        messages_column: str | None = None,
        id_column: str | None = None,
        page_column: str | None = None,
        dpi: float | None = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        choices: Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        outage_timeout: float = 0,
        **options: Any,
    ) -> None:
        parser = RowParser(
            prompt=prompt,
            prompt_template=prompt_template,
            system_prompt=system_prompt,
            image_column=image_column,
            prompt_column=prompt_column,
            messages_column=messages_column,
            id_column=id_column,
            page_column=page_column,
            dpi=dpi,
            uses_sampling=not choices,
            has_adapters=bool(options.get("lora_modules")),
        )
        answers = AnswerOptions(
            sampling_params=sampling_params,
            choices=choices,
            json_schema=json_schema,
            outage_timeout=outage_timeout,
            has_engine_seed=options.get("seed") is not None,
        )
        answers.warn_about_sampling()
        engine = EngineOptions.parse({"model": model, **options}, [*ROW_OPTIONS, *_ANSWER_OPTIONS])
        self._predict = Predict(engine, answers, parser)
        self._lock = threading.Lock()
        self._running = 0
        self._calls = 0
        self._may_advise = is_ray_initialized() and in_worker()

    def __call__(self, batch: Any) -> pa.Table:
        """Thread-safe. Concurrent calls keep the engine busy between batches."""
        with self._lock:
            self._calls += 1
            self._may_advise &= not self._running
            self._running += 1
            if self._may_advise and self._calls == _CALLS_BEFORE_ADVICE:
                logger.warning(
                    "The engine drains after each batch, as batches come one at a time. To keep it "
                    "full, use LLMImagePredictor.apply(ds, ...), or pass map_batches small blocks "
                    "and compute=ActorPoolStrategy(size=N, max_concurrent_calls_per_actor=16, "
                    "enable_true_multi_threading=True)."
                )
        try:
            return self._predict(batch)
        finally:
            with self._lock:
                self._running -= 1

    @staticmethod
    def apply(
        dataset: "Dataset",
        *,
        replicas: int | tuple[int, int] = 1,
        preprocessors: int | tuple[int, int] = 0,
        batch_size: int | None = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> "Dataset":
        """Calls `dataset.map_batches` with the pool, resources and concurrency to fill engines.

        A pair is an autoscaling range. `preprocessors` are actors that fetch, decode and tile on
        CPU nodes. The other arguments are the constructor's.
        """
        from foveate.cluster.data.pools import ActorPools, ScalingConfig
        from foveate.cluster.node.resolution import with_absolute_models

        def take(names: Sequence[str]) -> dict[str, Any]:
            return {name: arguments.pop(name) for name in names if name in arguments}

        scale = ScalingConfig.parse(replicas, preprocessors, batch_size)
        has_seed = arguments.get("seed") is not None
        answers = AnswerOptions(
            sampling_params=sampling_params, has_engine_seed=has_seed, **take(_ANSWER_OPTIONS)
        )
        answers.warn_about_sampling()
        parser = RowParser(
            uses_sampling=not answers.choices,
            has_adapters=bool(arguments.get("lora_modules")),
            **take(ROW_OPTIONS),
        )
        others = [*ROW_OPTIONS, *_ANSWER_OPTIONS, "replicas", "preprocessors"]
        options = EngineOptions.parse(arguments, others)
        if has_seed and scale.replicas.max_size > 1 and not parser.id_column:
            logger.warning(
                "With seed, all replicas draw the same random numbers: leave it out, or seed each "
                "row by its id with id_column."
            )
        pools = ActorPools(with_absolute_models(options), scale)
        return add_stages(split_blocks(dataset, pools.batch_size), pools, answers, parser)
