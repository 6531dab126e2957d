"""The callable class for `ds.map_batches`: appends the model's answers to a batch of images."""

import logging
import pickle
import secrets
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from foveate.cluster.data.columns import OUTPUT_SCHEMA, append_columns, as_table, check_no_clash
from foveate.cluster.data.inference import RowPredictor, RowPreprocessor, RowRequest
from foveate.cluster.data.row_parser import ROW_OPTIONS, RowParser
from foveate.cluster.data.row_settings import JobSampling, with_params
from foveate.workers.config.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.config.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ray.data import Dataset

logger = logging.getLogger(__name__)

_REQUEST_COLUMN = "_foveate_prepared"


class LLMImagePredictor:
    """Generates text for each row's images. It also accepts all of `LLM`'s options.

    `prompt` applies to every row. Without it, each row's input comes from `messages_column` or
    `prompt_column`, which default to `messages` and `prompt`. `sampling_params` is a
    `SamplingParams`, or a dict of fields that override the checkpoint's defaults. A column of
    that name overrides it for each row. Without `seed`, each replica draws a random one.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        prompt: str | None = None,
        system_prompt: str | None = None,
        image_column: str | Literal[False] | None = None,
        prompt_column: str | None = None,
        messages_column: str | None = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._parser = RowParser(
            prompt=prompt,
            system_prompt=system_prompt,
            image_column=image_column,
            prompt_column=prompt_column,
            messages_column=messages_column,
        )
        JobSampling.resolve(SamplingParams(), sampling_params)  # validate before the model loads
        if options.get("seed") is None:  # or replicas, and restarts, would repeat the same draws
            options["seed"] = secrets.randbits(63)
        self._predictor = RowPredictor(
            EngineOptions.parse({"model": model, **options}, ROW_OPTIONS)
        )
        self._sampling = JobSampling.resolve(self._predictor.engine.default_params, sampling_params)

    def __call__(self, batch: Any) -> pa.Table:
        """Thread-safe. Concurrent calls keep the engine busy between batches."""
        table = as_table(batch)
        check_no_clash(table.column_names)
        return self._predict(table, self._parser(table))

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
        from foveate.cluster.node.resolution import absolute_model_path

        scale = ScalingConfig.parse(replicas, preprocessors, batch_size)
        row_options = {name: arguments.pop(name) for name in ROW_OPTIONS if name in arguments}
        parser = RowParser(**row_options)
        JobSampling.resolve(SamplingParams(), sampling_params)
        options = EngineOptions.parse(arguments, [*ROW_OPTIONS, "replicas", "preprocessors"])
        if arguments.get("seed") is not None and scale.replicas.max_size > 1:
            logger.warning(
                "With seed, all replicas draw the same random numbers: leave it out, or give each "
                "row its own seed in a sampling_params column."
            )
        pools = ActorPools(replace(options, model=absolute_model_path(options.model)), scale)
        # A task processes a whole block, and only separate tasks run concurrently.
        dataset = dataset.repartition(target_num_rows_per_block=pools.batch_size)
        batching: dict[str, Any] = {"batch_size": pools.batch_size, "batch_format": "pyarrow"}
        if scale.preprocessors.max_size:
            dataset = dataset.map_batches(
                _PreprocessStage,
                fn_constructor_args=(pools.options, parser),
                **batching,
                **pools.for_preprocessors(),
            )
        return dataset.map_batches(
            _PredictStage if scale.preprocessors.max_size else LLMImagePredictor,
            fn_constructor_kwargs={
                **asdict(pools.options),
                **row_options,
                "seed": arguments.get("seed"),
                "sampling_params": sampling_params,
            },
            **batching,
            **pools.for_replicas(),
        )

    def _predict(self, table: pa.Table, requests: list[RowRequest]) -> pa.Table:
        rows = [with_params(request, self._sampling) for request in requests]
        answers = self._predictor([request for request, _ in rows], [params for _, params in rows])
        return append_columns(table, pa.Table.from_pylist(answers, OUTPUT_SCHEMA))


class _PreprocessStage:
    """Appends a column of pickled, preprocessed requests."""

    def __init__(self, options: EngineOptions, parser: RowParser) -> None:
        self._preprocessor = RowPreprocessor(options)
        self._parser = parser

    def __call__(self, table: pa.Table) -> pa.Table:
        check_no_clash(table.column_names)
        if _REQUEST_COLUMN in table.column_names:  # the next stage would unpickle the user's data
            raise ValueError(f"The column name {_REQUEST_COLUMN} is reserved: rename that column.")
        requests = self._preprocessor(self._parser(table))
        pickled = pa.array([*map(pickle.dumps, requests)], pa.large_binary())
        return table.append_column(_REQUEST_COLUMN, pickled)


class _PredictStage(LLMImagePredictor):
    """Reads its requests from the column that `_PreprocessStage` appended."""

    def __call__(self, batch: Any) -> pa.Table:
        requests = [pickle.loads(cell.as_buffer()) for cell in batch[_REQUEST_COLUMN]]
        return self._predict(batch.drop_columns(_REQUEST_COLUMN), requests)
