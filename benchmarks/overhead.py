"""The host's time for a decode step: all of the engine but the model and the logits' arithmetic."""

import argparse
import time
from collections import deque

import numpy as np
import torch

from benchmarks.engines import MODEL
from foveate import SamplingParams
from foveate.models.files import resolve_files
from foveate.models.kernels.reference import Kernels
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.core import EngineCore
from foveate.workers.engine.detokenizer import TokenDecoder
from foveate.workers.engine.input_processor import EngineCoreRequest
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import Step, StepOutput
from foveate.workers.runner.step_inputs import sampled_tokens, token_inputs
from foveate.workers.sampling.sampler import PendingSamples, sample
from foveate.workers.scheduler.scheduler import Scheduler, SchedulerConfig
from foveate.workers.startup import make_builder

RUNNING = 256
BLOCK_SIZE = 16
CONTEXT = 8192
_STEPS_PER_TURN = BLOCK_SIZE  # so that each turn fills a block of every answer
_ANSWER = "A café's red sign stands by the road, under a clear sky — 晴れ. Two people walk past it."
# Requests that wait, and tokens that each answer already has.
CASES = ((0, 0), (10_000, 0), (0, 4000))


class _FixedText(Kernels):
    """Kernels whose argmax returns the tokens of a fixed text."""

    def __init__(self, token_ids: list[int]) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        text = torch.tensor(token_ids)
        self._turns = deque(text.roll(-n).repeat(RUNNING)[:RUNNING] for n in range(len(text)))

    def argmax(self, logits: torch.Tensor) -> torch.Tensor:
        self._turns.rotate(-1)
        return self._turns[0][: len(logits)]


class _NoModel:
    """An executor that builds a step's inputs and samples, with no model in between."""

    input_seconds = 0.0

    def __init__(self, kernels: Kernels, vocabulary: int) -> None:
        self._kernels = kernels
        self._logits = torch.empty(RUNNING, vocabulary).zero_()
        self._launched: deque[PendingSamples] = deque()

    def launch(self, step: Step) -> None:
        began = time.perf_counter()
        token_inputs(step.chunks, BLOCK_SIZE)
        rows = len(sampled_tokens(step.chunks, step.sampled_chunks))
        self.input_seconds += time.perf_counter() - began
        self._launched.append(sample(self._logits[:rows], step.sampling, self._kernels))

    def collect(self) -> StepOutput:
        return StepOutput(self._launched.popleft().wait())


def decoding(async_scheduling: bool, model: str, waiting: int, generated: int) -> EngineCore:
    """An engine core whose running requests are all past their prompts."""
    builder = make_builder(EngineOptions.parse({"model": model}), resolve_files)
    processor = builder.processor
    tokenizer = processor.family.tokenizer
    config = SchedulerConfig(
        blocks=RUNNING * CONTEXT // BLOCK_SIZE,
        block_size=BLOCK_SIZE,
        max_seqs=RUNNING,
        max_tokens=CONTEXT,
        max_encoder_rows=1,
        prefix_caching=True,
        tile_cache_bytes=0,
        bytes_per_row=0,
    )
    executor = _NoModel(_FixedText(tokenizer.encode(_ANSWER, False)), processor.settings.vocab_size)
    decoder = TokenDecoder(tokenizer)
    core = EngineCore(Scheduler(config), executor, decoder, frozenset(), CONTEXT, async_scheduling)
    for number in range(RUNNING + waiting):
        prompt = processor({"prompt_token_ids": [100 + number % RUNNING] * (64 + number % 32)})
        core.add_request(
            EngineCoreRequest(
                RequestHandle(str(number), 1), prompt, SamplingParams(temperature=0), 0
            )
        )
    for _ in range(generated + 2 * _STEPS_PER_TURN):
        core.step()
    return core


def take_turn(core: EngineCore) -> tuple[float, float]:
    """Mean milliseconds per step: the engine without the model's inputs, then those inputs."""
    values = core.recorder.stats.values
    executor = core.executor
    executor.input_seconds = 0.0
    before = values["generation_tokens"]
    began = time.perf_counter()
    for _ in range(_STEPS_PER_TURN):
        core.step()
    seconds = time.perf_counter() - began
    inputs = executor.input_seconds
    if values["generation_tokens"] - before != _STEPS_PER_TURN * RUNNING:
        raise RuntimeError("A step did not give every running request a token.")
    return (seconds - inputs) * 1e3 / _STEPS_PER_TURN, inputs * 1e3 / _STEPS_PER_TURN


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    print(f"Milliseconds a step with {RUNNING} running: median (best) of {turns} turns.\n")
    print("| Loop |", *(f"{w:,} waiting, answers of {g:,} tokens |" for w, g in CASES))
    print("|---" * (len(CASES) + 1) + "|")
    for name, async_scheduling in (("CPU", False), ("GPU", True)):
        cores = [decoding(async_scheduling, MODEL, *case) for case in CASES]
        # They alternate, so that a slowdown of the machine affects all cases.
        times = np.array([list(map(take_turn, cores)) for _ in range(turns)])
        for part, title in enumerate(("scheduler, sampler and detokenizer", "the model's inputs")):
            cells = (f"{np.median(own):.2f} ({own.min():.2f}) |" for own in times[..., part].T)
            print(f"| {name}: {title} |", *cells)


if __name__ == "__main__":
    main()
