"""The settings that shape a job's answers, which a run that resumes it must share."""

from collections.abc import Mapping
from typing import Any

from foveate.cluster.storage import Location

RECORDED_OPTIONS = (
    *("model", "revision", "hf_overrides", "dtype", "quantization"),
    *("detail", "mm_processor_kwargs"),
)
_COMPARED = (
    *RECORDED_OPTIONS,
    *("chat_template", "prompt", "prompt_column", "system_prompt", "image_columns", "id_columns"),
    *("json_schema", "choices", "sampling_params"),
)
_SOMETIMES_UNRECORDED = ("chat_template",)
_LONGEST_VALUE = 200


def check_same(stored: Mapping[str, Any], given: Mapping[str, Any], folder: Location) -> None:
    changes = []
    for name in _COMPARED:
        old, new = stored.get(name) or None, given[name] or None
        if name == "model":
            changes += _model_changes(stored, given)
        elif name == "revision" and stored.get("commit"):
            continue  # the commit says it
        elif name == "sampling_params" and old and new:
            changes += [_change(key, old[key], new[key]) for key in old if old[key] != new[key]]
        elif old != new and (name in stored or name not in _SOMETIMES_UNRECORDED):
            changes.append(_change(name, old, new))
    if changes:
        raise refusal(folder, "; ".join(changes))


def check_same_files(stored: Mapping[str, int], sizes: Mapping[str, int], folder: Location) -> None:
    for file, size in sizes.items():
        if stored.get(file, size) != size:
            raise refusal(folder, f"{file} has changed, and its rows are known by their numbers")


def refusal(folder: Location, cause: str) -> ValueError:
    return ValueError(
        f"{folder} holds the answers of another job: {cause}. Run it as before to resume it, "
        "choose another folder, or replace its answers with --overwrite."
    )


def _model_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """A folder is known by its files, so it may move, and may not change where it is."""
    old, new = stored.get("model_files"), given["model_files"]
    if old and new:
        differing = sorted(
            name for name in old.keys() | new.keys() if old.get(name) != new.get(name)
        )
        return [f"the model differs in {', '.join(differing)}"] * bool(differing)
    if stored.get("model") != given["model"]:
        return [_change("model", stored.get("model"), given["model"])]
    if stored.get("commit") not in (None, given["commit"]):
        return [_change("the model's revision", stored["commit"], given["commit"])]
    return []


def _change(name: str, old: object, new: object) -> str:
    return f"{name} was {old!r:.{_LONGEST_VALUE}} and is now {new!r:.{_LONGEST_VALUE}}"
