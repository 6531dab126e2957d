"""The batch job: a folder of images becomes a Parquet folder of answers, through Ray Data."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data
import torch
from ray.exceptions import ActorDiedError

from foveate.cluster.embedded import start_embedded_ray
from foveate.cluster.inputs import list_images
from foveate.cluster.nodes import last_line
from foveate.cluster.output import OutputFolder
from foveate.cluster.predictor import LLMImagePredictor, row_params
from foveate.models.errors import ModelError
from foveate.models.files import resolve_files
from foveate.processors.sources import printable
from foveate.workers.options import EngineOptions
from foveate.workers.startup import draw_blueprint, with_weights

# Small batches show progress early. Many at once keep the engine full past a long answer.
_ROWS_A_BATCH = {"cpu": 4, "cuda": 32}
_BATCHES_AT_ONCE = 16
_OBJECT_STORE_BYTES = 2**28  # only paths and answers pass through it


@dataclass(slots=True)
class Summary:
    images: int
    skipped_files: int
    rows: int = 0
    errors: int = 0
    truncated: int = 0
    first_error: str | None = None

    def count(self, table: pa.Table) -> None:
        errors = table["error"].drop_null().to_pylist()
        self.rows += len(table)
        self.errors += len(errors)
        self.truncated += table["finish_reason"].to_pylist().count("length")
        self.first_error = self.first_error or next(iter(errors), None)


class BatchJob:
    """Making one checks all that it can and fetches the model, before Ray starts."""

    def __init__(
        self,
        source: Path,
        output: Path,
        prompt: str,
        options: EngineOptions,
        sampling: Mapping[str, Any],
        overwrite: bool = False,
    ) -> None:
        self._prompt, self._options = prompt, options
        self._listing = list_images(source)
        self._output = OutputFolder(output, overwrite)
        blueprint, files = draw_blueprint(options, resolve_files)
        self._params = row_params(blueprint.default_params, sampling)
        self._folder = with_weights(options, files, resolve_files).folder
        self.summary = Summary(len(self._listing.images), self._listing.skipped)

    def run(self, on_progress: Callable[[Summary], object]) -> Summary:
        start_embedded_ray(object_store_memory=_OBJECT_STORE_BYTES)
        try:
            for table in self._answers():
                if not self.summary.rows:  # a model that cannot start has cost no earlier answers
                    self._output.begin(self._record())
                self._output.add(table)
                self.summary.count(table)
                on_progress(self.summary)
        except ActorDiedError as error:
            raise ModelError(f"The model's process ended: {last_line(error)}") from error
        finally:
            self._output.commit()
            ray.shutdown()
        return self.summary

    def _answers(self) -> Iterator[pa.Table]:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        on_gpu = self._options.device != "cpu" and torch.cuda.device_count() > 0
        size = _ROWS_A_BATCH["cuda" if on_gpu else "cpu"]
        paths = self._listing.images
        # As URLs, which can hold a name that is not UTF-8. The engine opens each file itself.
        rows = pa.table({"id": [*map(printable, paths)], "url": [path.as_uri() for path in paths]})
        arguments = asdict(self._options) | {"model": str(self._folder), "revision": None}
        dataset = ray.data.from_arrow(rows, override_num_blocks=-(-len(paths) // size)).map_batches(
            LLMImagePredictor,
            fn_constructor_kwargs=arguments
            | {"prompt": self._prompt, "sampling_params": self._params},
            batch_size=size,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=1,
                max_tasks_in_flight_per_actor=_BATCHES_AT_ONCE,
                max_concurrent_calls_per_actor=_BATCHES_AT_ONCE,
                enable_true_multi_threading=True,
            ),
            num_gpus=int(on_gpu and self._options.tensor_parallel_size == 1),
        )
        for table in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield pa.table(table).drop_columns("url")

    def _record(self) -> dict[str, Any]:
        """The settings that shape the answers."""
        options = self._options
        names = ("model", "revision", "hf_overrides", "dtype", "detail", "mm_processor_kwargs")
        return {
            **{name: getattr(options, name) for name in names},
            "prompt": self._prompt,
            "sampling_params": asdict(self._params),
        }
