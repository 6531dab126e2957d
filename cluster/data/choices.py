"""A label for each row, with its probability among the choices."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from foveate.cluster.data.inference import (
    RowOutput,
    RowPredictor,
    RowRequest,
    failed_output,
    output_columns,
    preprocess,
    wait_for_output,
    with_digest,
)
from foveate.processors.errors import ErrorCode, RequestError
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.outputs import CompletionOutput

_ROWS_AT_ONCE = 64  # each holds its tiles


class Chooser:
    """Scores every choice, since the likeliest first token need not start the likeliest label."""

    def __init__(self, predictor: RowPredictor, choices: Sequence[str]) -> None:
        self._predictor = predictor
        self._choices = choices
        self._threads = ThreadPoolExecutor(_ROWS_AT_ONCE)
        self._spellings = spellings_of(choices)
        self._params = [
            SamplingParams(temperature=0, logprobs=0, structured_outputs={"choice": [text]})
            for text in self._spellings
        ]

    def __call__(self, requests: Sequence[RowRequest]) -> list[RowOutput]:
        return list(self._threads.map(self._choose, requests))

    def _choose(self, request: RowRequest) -> RowOutput:
        engine = self._predictor.engine
        request = preprocess(self._predictor.fetch_images(request), engine.processor)
        if request.error:
            return failed_output(request.error)
        prompt = request.processed or request.chat
        # The first fills the caches, so that the others compute little but their own tokens.
        handles = [engine.submit(prompt, self._params[0], lora=request.lora)]
        if not wait_for_output(handles[0]).error:
            handles += [engine.submit(prompt, one, lora=request.lora) for one in self._params[1:]]
        outputs = [wait_for_output(handle) for handle in handles]
        for handle, output in zip(handles, outputs, strict=True):
            if handle.exception:
                return failed_output(handle.exception)
            if output.outputs[0].finish_reason != "stop":
                message = "The prompt takes so many tokens that no label fits."
                return failed_output(RequestError(message, code=ErrorCode.PROMPT_TOO_LONG))
        shares = _shares([output.outputs[0] for output in outputs])
        totals = dict.fromkeys(self._choices, 0.0)
        for label, share in zip(self._spellings.values(), shares, strict=True):
            totals[label] += share
        label = max(totals, key=totals.__getitem__)
        own = handles[list(self._spellings).index(label)]
        probability = totals[label] / sum(shares)
        columns = output_columns(own, None) | {"label": label, "probability": probability}
        return with_digest(columns, request.digest)


def spellings_of(choices: Sequence[str]) -> dict[str, str]:
    """The ways in which a model may start its answer with a choice, each with that choice."""
    spellings = {choice: choice for choice in choices}
    for cased in (str, lambda choice: choice[0].upper() + choice[1:]):
        for choice in choices:
            spellings.setdefault(cased(choice), choice)
            spellings.setdefault(f" {cased(choice)}", choice)
    return spellings


def _shares(answers: list[CompletionOutput]) -> list[float]:
    """In proportion to their probabilities. That of "red" leaves out that of "red car"."""
    logprobs = {tuple(answer.token_ids): answer.cumulative_logprob or 0.0 for answer in answers}
    best = max(logprobs.values())
    whole = {tokens: math.exp(logprob - best) for tokens, logprob in logprobs.items()}
    own = dict(whole)
    for tokens in whole:
        starts = (tokens[:length] for length in range(len(tokens) - 1, 0, -1))
        if longest := next((start for start in starts if start in whole), None):
            own[longest] -= whole[tokens]
    return [max(own[tuple(answer.token_ids)], 0.0) for answer in answers]
