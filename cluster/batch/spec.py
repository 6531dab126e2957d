"""Everything that a job was asked to do, checked, and what that means for its model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from foveate.cluster.batch.output import record
from foveate.cluster.batch.output.folder import RECORD
from foveate.cluster.batch.sources.options import InputOptions
from foveate.cluster.data.stages import AnswerOptions
from foveate.cluster.node.pins import Pins
from foveate.cluster.node.resolution import pin_commits, with_absolute_models
from foveate.cluster.storage import Location
from foveate.models.files import FileRequest, ModelFiles, resolve_files
from foveate.models.loading.adapter import read_adapter
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat.template import given_template
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.prompts import VideoInput, ask_about
from foveate.workers.config.checks import check_float
from foveate.workers.config.generation_config import (
    GENERATION_FILE,
    default_sampling_params,
    read_generation_config,
)
from foveate.workers.config.options import EngineOptions

_RECORDED_INPUT_OPTIONS = (
    *("encoding", "image_columns", "id_columns", "number_rows", "detects_data_sets"),
    *("prompt", "prompt_column", "system_prompt", "dpi", "prefers_documents", "detects_videos"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSpec:
    input: InputOptions
    output: Location  # the folder of part files
    options: EngineOptions
    answers: AnswerOptions
    export_to: Location | None = None
    overwrite: bool = False
    retry_errors: bool = False
    max_error_rate: float | None = None

    def __post_init__(self) -> None:
        if self.overwrite and self.retry_errors:
            raise ValueError("--overwrite redoes every row: give it or --retry-errors, not both.")
        if self.max_error_rate is not None:
            check_float("--max-error-rate", self.max_error_rate, 0, 1)
        is_foreign = (
            self.export_to
            and self.export_to.info().is_file
            and not (self.output / RECORD).info().is_file
        )
        if is_foreign and not self.overwrite:
            raise ValueError(
                f"{self.export_to} exists, without the folder {self.output} that a job resumes "
                "from: choose another name, or replace the file with --overwrite."
            )

    def answers_for(self, is_openai_batch: bool) -> AnswerOptions:
        if is_openai_batch and (self.answers.choices or self.answers.json_schema is not None):
            raise ValueError(
                "OpenAI batch requests shape their own answers, with response_format: leave out "
                "--choices and --json-schema."
            )
        return replace(self.answers, has_responses=is_openai_batch)


def video_refusal(options: EngineOptions) -> str | None:
    """Why the model takes no video, if it does not. Fetches only its small files."""
    from foveate.workers.startup import make_builder  # this imports torch

    try:
        make_builder(options, resolve_files).processor.measure(ask_about([VideoInput([])], ""))
    except RequestError as error:
        return str(error) if error.code is ErrorCode.NO_VIDEO else None
    return None


class JobModel:
    """The model's small files and its adapters, at the commits at which the job began."""

    def __init__(self, spec: JobSpec, stored: Mapping[str, Any] | None) -> None:
        self._spec = spec
        options = spec.options
        self._commits: dict[str, str] = {}  # by repository: the model, its base and its code
        self._adapter_commits: dict[str, str] = {}  # those of `lora_modules`
        if stored and (stored["model"], stored["revision"]) == (options.model, options.revision):
            own = {options.model: stored["commit"]} if stored.get("commit") else {}
            self._commits = stored["other_commits"] | own
            self._adapter_commits = dict(stored["adapter_commits"])
        self.files = self.resolve(replace(options.file_request, weights=False))
        self._commits = dict(self.files.commits)
        self._commit = self._commits.get(options.model)
        self._adapters = {
            name: self.resolve(options.adapter_request(path))
            for name, path in (options.lora_modules or {}).items()
        }
        self._adapter_commits = {
            name: commit
            for files in self._adapters.values()
            for name, commit in files.commits.items()
        }
        checkpoint = Checkpoint(self.files.folder)
        defaults = default_sampling_params(read_generation_config(checkpoint))
        sampling = spec.answers.sampling(defaults)
        if stored:
            plain = replace(spec.answers, sampling_params=None).sampling(defaults).params
            stored = {"sampling_params": record.recorded_params(plain), **stored}
            stored = record.allowing_max_tokens(
                stored, sampling.params.max_tokens, spec.retry_errors
            )
            params = record.resumed_params(
                stored,
                sampling.params,
                checkpoint.read(GENERATION_FILE, required=False),
                lambda defaults: spec.answers.sampling(defaults).params,
            )
            sampling = replace(sampling, params=params)
        self.stored = stored
        self.sampling = sampling
        # As a worker needs them, which has another working directory and may start hours later.
        self.options = replace(
            with_absolute_models(options),
            model=options.model if self._commit else str(self.files.adapter or self.files.folder),
            revision=self._commit,
            chat_template=given_template(options.chat_template),
        )

    def resolve(self, request: FileRequest) -> ModelFiles:
        """`resolve_files`, at the job's commits."""
        commits = self._adapter_commits if request.part == "adapter" else self._commits
        return resolve_files(replace(request, commits={**commits, **request.commits}))

    def pin_for_workers(self) -> None:
        """Makes the engines of this Ray job resolve the same commits."""
        pins = Pins()
        pin_commits(pins, self.options.file_request, self.files)
        for name, path in (self.options.lora_modules or {}).items():
            pin_commits(pins, self.options.adapter_request(path), self._adapters[name])

    def record(self, given: InputOptions) -> dict[str, Any]:
        spec = self._spec
        settings = {
            **{name: getattr(spec.options, name) for name in record.RECORDED_OPTIONS},
            "commit": self._commit,
            "other_commits": {n: c for n, c in self._commits.items() if n != spec.options.model},
            "model_files": self.files.digests,
            "adapters": {n: read_adapter(one.folder).digest for n, one in self._adapters.items()},
            "adapter_commits": self._adapter_commits,
            "chat_template": self.options.chat_template,
            "inputs": [Location.parse(text).url for text in given.inputs],
            "image_root": given.image_root and Location.parse(given.image_root).url,
            **{name: getattr(given, name) for name in _RECORDED_INPUT_OPTIONS},
            "json_schema": spec.answers.json_schema,
            "choices": spec.answers.choices,
            "sampling_params": record.recorded_params(self.sampling.params),
            "retry_max_tokens": self.stored["retry_max_tokens"] if self.stored else [],
        }
        return dict(json.loads(json.dumps(settings)))
