"""The settings that shape a job's answers, which a run that resumes it must share."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from foveate.cluster.storage import Location
from foveate.models.loading.config import Config
from foveate.workers.config.generation_config import default_sampling_params
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

RECORDED_OPTIONS = (
    *("model", "revision", "hf_overrides", "dtype", "quantization", "kv_cache_dtype"),
    *("detail", "mm_processor_kwargs"),
)
_COMPARED = (
    *RECORDED_OPTIONS,
    *("chat_template", "prompt", "prompt_column", "system_prompt", "image_columns", "id_columns"),
    *("number_rows", "dpi", "json_schema", "choices", "sampling_params", "adapters"),
)
_SOMETIMES_UNRECORDED = ("chat_template",)
_LONGEST_VALUE = 200
# The first release read only these keys of generation_config.json, and had no default for top_k.
_FIRST_RELEASE_KEYS = (
    *("do_sample", "temperature", "max_new_tokens"),
    *("top_p", "top_k", "min_p", "repetition_penalty"),
)
_FIRST_RELEASE_MIN_TEMPERATURE = 0.01


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every key of a record is optional."""
    options = EngineOptions()
    return {
        **dict.fromkeys(("prompt", "image_root", "limit", "expected_rows")),
        **{name: getattr(options, name) for name in RECORDED_OPTIONS},
        "inputs": [],
        "detects_data_sets": False,
        "detects_videos": False,
        "has_pages": False,
        "other_commits": {},
        "adapter_commits": {},
        "retry_max_tokens": [],
        **stored,
    }


def allowing_max_tokens(
    stored: Mapping[str, Any], max_tokens: int | None, is_retry: bool
) -> dict[str, Any]:
    """A retry may change `max_tokens`. From then on, the job resumes with either value."""
    old = stored.get("sampling_params") or {}
    allowed = [*dict.fromkeys([*stored["retry_max_tokens"], old.get("max_tokens")])]
    if not old or max_tokens == old.get("max_tokens") or not (is_retry or max_tokens in allowed):
        return dict(stored)
    changed = {"sampling_params": old | {"max_tokens": max_tokens}, "retry_max_tokens": allowed}
    return {**stored, **changed}


def check_same(stored: Mapping[str, Any], given: Mapping[str, Any], folder: Location) -> None:
    if "sink_id_column" in stored:
        raise refusal(folder, "a ResumableSink wrote it")
    changes = []
    for name in _COMPARED:
        old = stored.get(name) or None
        new = given[name] or None
        if name == "model":
            changes += _model_changes(stored, given)
        elif name == "revision" and stored.get("commit"):
            continue  # the commit says it
        elif name == "sampling_params" and old and new:
            changes += _sampling_changes(old, new)
        elif old != new and (name in stored or name not in _SOMETIMES_UNRECORDED):
            changes.append(_change(name, old, new))
    if changes:
        raise refusal(folder, "; ".join(changes))


def recorded_params(params: SamplingParams) -> dict[str, Any]:
    return dict(json.loads(json.dumps(asdict(params))))


def resumed_params(
    stored: Mapping[str, Any],
    params: SamplingParams,
    generation: Config,
    apply_flags: Callable[[SamplingParams], SamplingParams],
) -> SamplingParams:
    """A job goes on as it began, if the same flags gave other `params` in the first release."""
    old = stored.get("sampling_params") or {}
    changes = _sampling_changes(old, recorded_params(params))
    if not (old and changes):
        return params
    values = {key: generation.values.get(key) for key in _FIRST_RELEASE_KEYS}
    values["top_k"] = values["top_k"] or 0
    earlier = apply_flags(default_sampling_params(Config(values, generation.source)))
    if 0 < earlier.temperature < _FIRST_RELEASE_MIN_TEMPERATURE:
        earlier = replace(earlier, temperature=_FIRST_RELEASE_MIN_TEMPERATURE)
    if _sampling_changes(old, recorded_params(earlier)):
        return params
    logger.warning(
        "This job keeps the sampling parameters that it began with. For a new job, %s.",
        "; ".join(changes),
    )
    return earlier


def check_same_files(stored: Mapping[str, int], sizes: Mapping[str, int], folder: Location) -> None:
    for file, size in sizes.items():
        if stored.get(file, size) != size:
            raise refusal(folder, f"{file} has changed, and its rows are known by their numbers")


def refusal(folder: Location, cause: str) -> ValueError:
    return ValueError(
        f"{folder} holds the answers of another job: {cause}. Run it as before to resume it, "
        "choose another folder, or replace its answers with --overwrite."
    )


def _sampling_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A parameter that a record lacks had its default. One that this release lacks must be off."""
    old = recorded_params(SamplingParams()) | dict(old)
    changes = [_change(key, old[key], new[key]) for key in new if old[key] != new[key]]
    return changes + [
        f"{key} was {value!r:.{_LONGEST_VALUE}}, which only another version of Foveate has"
        for key, value in old.items()
        if value and key not in new
    ]


def _model_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """A folder is known by its files, so it may move. A hub model is known by its id and commit.

    An adapter from the hub has both, since its base counts among the files.
    """
    old = stored.get("model_files")
    new = given["model_files"]
    if old and new:
        differing = sorted(
            name for name in old.keys() | new.keys() if old.get(name) != new.get(name)
        )
        if differing:
            return [f"the model differs in {', '.join(differing)}"]
        if not (stored.get("commit") or given["commit"]):
            return []
    if stored.get("model") != given["model"]:
        return [_change("model", stored.get("model"), given["model"])]
    if stored.get("commit") not in (None, given["commit"]):
        return [_change("the model's revision", stored["commit"], given["commit"])]
    return []


def _change(name: str, old: object, new: object) -> str:
    return f"{name} was {old!r:.{_LONGEST_VALUE}} and is now {new!r:.{_LONGEST_VALUE}}"
