"""The columns that hold a row's own settings, in the predictor and in the batch job alike."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from foveate.cluster.data.columns import column_values, find_column, is_null
from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.processors.errors import RequestError
from foveate.processors.prompts import Chat
from foveate.workers.config.sampling_params import SamplingParams, with_overrides

SETTING_COLUMNS = (
    "sampling_params",
    "system_prompt",
    "mm_processor_kwargs",
    "chat_template_kwargs",
)

GivenParams = SamplingParams | Mapping[str, Any] | None
Settings = Mapping[str, Any]  # a row's non-empty cells, by the settings' names


@dataclass(frozen=True, slots=True)
class JobSampling:
    """A job's sampling parameters, which each row may override."""

    params: SamplingParams
    has_temperature: bool  # if so, a row's `seed` or `top_p` does not turn sampling on

    @classmethod
    def resolve(cls, defaults: SamplingParams, given: GivenParams) -> Self:
        if isinstance(given, SamplingParams):
            return cls(_check_one_answer(given), True)
        given = given or {}
        return cls(_check_one_answer(with_overrides(defaults, given)), "temperature" in given)

    def for_row(self, own: GivenParams, has_response: bool) -> SamplingParams:
        """A row with its own `response` has room for several answers, and for logprobs."""
        if own is None:
            return self.params
        try:
            if isinstance(own, SamplingParams):
                params = own.clone()
            else:
                kept = {"temperature": self.params.temperature} if self.has_temperature else {}
                params = with_overrides(self.params, {**kept, **own})
            if has_response:
                return params
            if params.logprobs is not None and self.params.logprobs is None:
                raise ValueError("The output has no column for logprobs: set them for the job.")
            return _check_one_answer(params)
        except (TypeError, ValueError) as error:
            raise RequestError(f"The row's sampling_params are invalid. {error}") from None


def _check_one_answer(params: SamplingParams) -> SamplingParams:
    if params.prompt_logprobs is not None:
        raise ValueError("The output has no column for prompt_logprobs: use LLM, or the server.")
    if params.n != 1:
        raise ValueError("A row has one answer: leave out n.")
    return params


def setting_columns(
    names: Sequence[str], taken: Collection[str | None], has_adapters: bool = False
) -> dict[str, str]:
    """Maps each setting to its column. `taken` are the columns that already have another use."""
    free = [name for name in names if name not in taken]
    settings = (*SETTING_COLUMNS, "lora") if has_adapters else SETTING_COLUMNS
    return {name: column for name in settings if (column := find_column(free, name))}


def settings_by_row(table: pa.Table, columns: Mapping[str, str]) -> list[Settings]:
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name, column in columns.items():
        for row, cell in zip(rows, column_values(table, column), strict=True):
            if not is_null(cell) and not (isinstance(cell, str) and not cell.strip()):
                row[name] = cell
    return list(rows)


def request_with(
    messages: Sequence[Mapping[str, Any]], settings: Settings, system_prompt: str | None
) -> RowRequest:
    """The row's request, or its error. `system_prompt` is the job's, for a row with none."""
    try:
        system_prompt = settings.get("system_prompt", system_prompt)
        if not isinstance(system_prompt, str | None):
            raise RequestError(f"The row's system_prompt is {system_prompt!r:.80}: give a string.")
        if system_prompt and messages and not has_system_message(messages):
            messages = [{"role": "system", "content": system_prompt}, *messages]
        chat = Chat(
            messages=messages,
            mm_processor_kwargs=_read_dict(settings, "mm_processor_kwargs"),
            chat_template_kwargs=_read_dict(settings, "chat_template_kwargs"),
        )
        lora = str(settings["lora"]).strip() if "lora" in settings else None
        return RowRequest(chat, sampling=_read_sampling(settings), lora=lora)
    except RequestError as error:
        return failed_request(error)


def has_system_message(messages: Sequence[Mapping[str, Any]]) -> bool:
    return bool(messages) and messages[0].get("role") in ("system", "developer")


def with_params(request: RowRequest, sampling: JobSampling) -> tuple[RowRequest, SamplingParams]:
    """The request and its parameters. If those are invalid, the request has the error."""
    try:
        return request, sampling.for_row(request.sampling, request.respond is not None)
    except RequestError as error:
        return failed_request(error), sampling.params


def _read_sampling(settings: Settings) -> GivenParams:
    if isinstance(cell := settings.get("sampling_params"), SamplingParams):
        return cell
    return _read_dict(settings, "sampling_params")


def _read_dict(settings: Settings, name: str) -> dict[str, Any] | None:
    if (cell := settings.get(name)) is None:
        return None
    try:
        if isinstance(cell, str):
            value = json.loads(cell)
            if value is None:
                return None
            if isinstance(value, dict):  # nulls further in are the user's, as in a JSON Schema
                return {key: inner for key, inner in value.items() if inner is not None}
        elif isinstance(value := _from_columnar(cell), dict):
            return value
        elif isinstance(value, list) and not value:  # an empty Arrow map
            return None
    except (ValueError, RecursionError):
        pass
    raise RequestError(
        f"The row's {name} is {cell!r:.80}: give a dict, or a JSON object with double quotes."
    )


def _from_columnar(value: Any) -> Any:
    """Undoes what Arrow and NumPy do: integers beside a null become floats, and lists arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list) and value and all(map(_is_map_entry, value)):
        value = dict(value)
    if isinstance(value, Mapping):
        return {key: _from_columnar(inner) for key, inner in value.items() if not is_null(inner)}
    if isinstance(value, list | tuple):
        return [_from_columnar(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_map_entry(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2
