"""The class that `ds.map_batches` runs: a batch of images in, the same rows with answers out."""

import weakref
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from foveate.cluster.columns import (
    as_table,
    check_no_clash,
    choose_image_column,
    images_by_row,
    with_answers,
)
from foveate.cluster.launch import start_engine
from foveate.processors.prompts import ask_about
from foveate.workers.options import DEFAULT_MODEL, EngineOptions
from foveate.workers.sampling_params import SamplingParams, departing_from
from foveate.workers.step import EngineStopped


class LLMImagePredictor:
    """Asks `prompt` about each row's images. It takes all of `LLM`'s options too.

    `sampling_params` is a `SamplingParams`, or a dict of the fields in which to depart from the
    checkpoint's defaults.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        prompt: str,
        image_column: str | None = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be the question as a string, not {prompt!r}.")
        self._prompt, self._image_column = prompt, image_column
        row_params(SamplingParams(), sampling_params)  # before the model loads
        self._engine = start_engine(EngineOptions.parse({"model": model, **options}))
        weakref.finalize(self, self._engine.close)
        self._params = row_params(self._engine.default_params, sampling_params)

    def __call__(self, batch: Any) -> pa.Table:
        """Threads may call this at once, which keeps the engine full between batches."""
        table = as_table(batch)
        check_no_clash(table.column_names)
        column = choose_image_column(table.column_names, self._image_column)
        generations = [
            self._engine.submit(ask_about(images, self._prompt), self._params)
            for images in images_by_row(table, column)
        ]
        outputs = [generation.future.result() for generation in generations]
        for generation in generations:
            if isinstance(generation.exception, EngineStopped):  # no fault of the row's
                raise generation.exception
        return with_answers(table, outputs)


def row_params(
    defaults: SamplingParams, given: SamplingParams | Mapping[str, Any] | None
) -> SamplingParams:
    params = given if isinstance(given, SamplingParams) else departing_from(defaults, given or {})
    if params.n != 1 or params.logprobs is not None:
        raise ValueError("A row has one answer and no logprobs: leave out n and logprobs.")
    return params
