"""Everything that a job was asked to do, checked, and what that means for its model."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from foveate.cluster.batch.inputs import InputOptions
from foveate.cluster.batch.record import RECORDED_OPTIONS, recorded_params, resumed_params
from foveate.cluster.data.row_settings import JobSampling
from foveate.cluster.storage import Location
from foveate.models.files import ModelFiles, resolve_files
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import given_template
from foveate.workers.config.checks import check_float
from foveate.workers.config.generation_config import (
    GENERATION_FILE,
    default_sampling_params,
    read_generation_config,
)
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSpec:
    input: InputOptions
    output: Location
    options: EngineOptions
    sampling: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    json_schema: Mapping[str, Any] | None = None
    choices: Sequence[str] | None = None
    overwrite: bool = False
    retry_errors: bool = False
    max_error_rate: float | None = None

    def __post_init__(self) -> None:
        forms = {"--json-schema": self.json_schema, "--choices": self.choices}
        for name in ("structured_outputs", "response_format"):
            forms[f"--{name.replace('_', '-')}"] = self.sampling.get(name)
        if len(given := [flag for flag, value in forms.items() if value is not None]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both shape the answer: give only one.")
        if self.overwrite and self.retry_errors:
            raise ValueError("--overwrite redoes every row: give it or --retry-errors, not both.")
        if self.max_error_rate is not None:
            check_float("--max-error-rate", self.max_error_rate, 0, 1)
        if (choices := self.choices) is not None:
            if not all(choices) or len(set(choices)) < max(2, len(choices)):
                raise ValueError("--choices takes two or more different labels, such as yes,no.")
            if self.sampling:
                logger.warning("--choices scores every label, so sampling flags have no effect.")
        self.resolve_sampling(SamplingParams())

    def resolve_sampling(self, defaults: SamplingParams) -> JobSampling:
        if self.choices:
            return JobSampling.resolve(defaults, SamplingParams(temperature=0))
        form = (
            {} if self.json_schema is None else {"structured_outputs": {"json": self.json_schema}}
        )
        return JobSampling.resolve(defaults, {**self.sampling, **form})


class JobModel:
    """The model's small files, at the revision at which the job began."""

    def __init__(self, spec: JobSpec, stored: Mapping[str, Any] | None) -> None:
        self._spec, options = spec, spec.options
        request = replace(options.file_request, weights=False)
        named = (options.model, options.revision)
        if stored and stored.get("commit") and (stored["model"], stored["revision"]) == named:
            request = replace(request, commits={options.model: stored["commit"]})
        self.files: ModelFiles = resolve_files(request)
        self._commit = self.files.commits.get(options.model)
        checkpoint = Checkpoint(self.files.folder)
        sampling = spec.resolve_sampling(
            default_sampling_params(read_generation_config(checkpoint))
        )
        if stored:
            params = resumed_params(
                stored,
                sampling.params,
                checkpoint.read(GENERATION_FILE, required=False),
                lambda defaults: spec.resolve_sampling(defaults).params,
            )
            sampling = replace(sampling, params=params)
        self.sampling = sampling
        # As a worker needs them, which has another working directory and may start hours later.
        self.options = replace(
            options,
            model=options.model if self._commit else str(self.files.folder),
            revision=self._commit,
            download_dir=options.download_dir and Location.parse(options.download_dir).path,
            chat_template=given_template(options.chat_template),
        )

    def record(self) -> dict[str, Any]:
        spec, given = self._spec, self._spec.input
        record = {
            **{name: getattr(spec.options, name) for name in RECORDED_OPTIONS},
            "commit": self._commit,
            "model_files": self.files.digests,
            "chat_template": self.options.chat_template,
            "inputs": [Location.parse(text).url for text in given.inputs],
            "encoding": given.encoding,
            "image_columns": given.image_columns,
            "id_columns": given.id_columns,
            "prompt": given.prompt,
            "prompt_column": given.prompt_column,
            "system_prompt": spec.system_prompt,
            "json_schema": spec.json_schema,
            "choices": spec.choices,
            "sampling_params": recorded_params(self.sampling.params),
        }
        return dict(json.loads(json.dumps(record)))
