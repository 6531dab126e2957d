"""The class that `ds.map_batches` runs: a batch of images in, the same rows with answers out."""

import pickle
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from foveate.cluster.data.columns import OUTPUT_SCHEMA, append_columns, as_table, check_no_clash
from foveate.cluster.data.inference import RowPredictor, RowPreprocessor, RowRequest
from foveate.cluster.data.row_parser import RowParser
from foveate.workers.config.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.config.sampling_params import SamplingParams, with_overrides

if TYPE_CHECKING:
    from ray.data import Dataset

_PREPARED = "_foveate_prepared"
_ABOUT_ROWS = [field.name for field in fields(RowParser)]


class LLMImagePredictor:
    """Asks about each row's images. It takes all of `LLM`'s options too.

    The question is `prompt`, or else the row's own: from `messages_column` or `prompt_column`,
    which default to `messages` and `prompt`. `sampling_params` is a `SamplingParams`, or a dict of
    the fields in which to depart from the checkpoint's defaults.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        prompt: str | None = None,
        system_prompt: str | None = None,
        image_column: str | None = None,
        prompt_column: str | None = None,
        messages_column: str | None = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._conversations = RowParser(
            prompt=prompt,
            system_prompt=system_prompt,
            image_column=image_column,
            prompt_column=prompt_column,
            messages_column=messages_column,
        )
        row_params(SamplingParams(), sampling_params)  # before the model loads
        self._answerer = RowPredictor(EngineOptions.parse({"model": model, **options}, _ABOUT_ROWS))
        self._params = row_params(self._answerer.engine.default_params, sampling_params)

    def __call__(self, batch: Any) -> pa.Table:
        """Threads may call this at once, which keeps the engine full between batches."""
        table = as_table(batch)
        check_no_clash(table.column_names)
        return self._with_answers(table, self._conversations(table))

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
        """`dataset.map_batches` with the pool, resources and concurrency that keep engines full.

        A pair is an autoscaling range. `preprocessors` are actors that fetch, decode and tile on
        CPU nodes. The other arguments are the constructor's.
        """
        from foveate.cluster.data.pools import ActorPools, ScalingConfig
        from foveate.cluster.node.resolution import absolute_model_path

        scale = ScalingConfig.parse(replicas, preprocessors, batch_size)
        about_rows = {name: arguments.pop(name) for name in _ABOUT_ROWS if name in arguments}
        conversations = RowParser(**about_rows)
        row_params(SamplingParams(), sampling_params)
        options = EngineOptions.parse(arguments, [*_ABOUT_ROWS, "replicas", "preprocessors"])
        pools = ActorPools(replace(options, model=absolute_model_path(options.model)), scale)
        # A task takes a whole block, and only tasks overlap.
        dataset = dataset.repartition(target_num_rows_per_block=pools.batch_size)
        by_block: dict[str, Any] = {"batch_size": pools.batch_size, "batch_format": "pyarrow"}
        if scale.preprocessors.max_size:
            dataset = dataset.map_batches(
                _Preprocessor,
                fn_constructor_args=(pools.options, conversations),
                **by_block,
                **pools.for_preprocessors(),
            )
        given = {**asdict(pools.options), **about_rows, "sampling_params": sampling_params}
        return dataset.map_batches(
            _AfterPreprocessor if scale.preprocessors.max_size else LLMImagePredictor,
            fn_constructor_kwargs=given,
            **by_block,
            **pools.for_replicas(),
        )

    def _with_answers(self, table: pa.Table, questions: list[RowRequest]) -> pa.Table:
        answers = self._answerer(questions, [self._params] * len(questions))
        return append_columns(table, pa.Table.from_pylist(answers, OUTPUT_SCHEMA))


class _Preprocessor:
    def __init__(self, options: EngineOptions, conversations: RowParser) -> None:
        self._preparer, self._conversations = RowPreprocessor(options), conversations

    def __call__(self, table: pa.Table) -> pa.Table:
        check_no_clash(table.column_names)
        if _PREPARED in table.column_names:  # it would be unpickled
            raise ValueError(f"The column name {_PREPARED} is reserved: rename that column.")
        questions = self._preparer(self._conversations(table))
        pickled = pa.array([*map(pickle.dumps, questions)], pa.large_binary())
        return table.append_column(_PREPARED, pickled)


class _AfterPreprocessor(LLMImagePredictor):
    def __call__(self, batch: Any) -> pa.Table:
        questions = [pickle.loads(cell.as_buffer()) for cell in batch[_PREPARED]]
        return self._with_answers(batch.drop_columns(_PREPARED), questions)


def row_params(
    defaults: SamplingParams, given: SamplingParams | Mapping[str, Any] | None
) -> SamplingParams:
    params = given if isinstance(given, SamplingParams) else with_overrides(defaults, given or {})
    if params.n != 1 or params.logprobs is not None:
        raise ValueError("A row has one answer and no logprobs: leave out n and logprobs.")
    return params
