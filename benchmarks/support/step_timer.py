"""Times steps for `overhead.py`. It runs on this checkout and on dc6f1cd, whose modules differ."""

import gc
import importlib.util
import json
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from foveate import SamplingParams
from foveate.models.files import resolve_files

RUNNING = 256
_GREEDY = {"temperature": 0}
_PENALTIES = {**_GREEDY, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
_TOP_P = {"temperature": 0.7, "top_p": 0.9}
_GRAMMAR = {**_GREEDY, "structured_outputs": {"regex": r'[^"\\]*"'}}  # as inside a JSON string
# The first request's parameters, the others', and the number that wait.
REQUESTS = {
    "greedy": (_GREEDY, _GREEDY, 0),
    "penalties": (_PENALTIES, _PENALTIES, 0),
    "top-p": (_TOP_P, _TOP_P, 0),
    "one-grammar": (_GRAMMAR, _GREEDY, 0),
    "backlog": (_GREEDY, _GREEDY, 10_000),
}
_BLOCK_SIZE = 16
_CONTEXT = 8192
_STEPS_PER_TURN = _BLOCK_SIZE  # so that each turn fills a block of every answer
_ANSWER = "A café's red sign stands by the road, under a clear sky — 晴れ. Two people walk past it."
_SCHEDULER = {
    "blocks": RUNNING * _CONTEXT // _BLOCK_SIZE,
    "block_size": _BLOCK_SIZE,
    "max_seqs": RUNNING,
    "max_tokens": RUNNING * _CONTEXT,
    "prefix_caching": True,
    "tile_cache_bytes": 0,
    "bytes_per_row": 0,
}
_META = torch.device("meta")
_LAUNCH_SECONDS = 8e-6
_VIEW_SECONDS = 2e-6
_VIEWS = {"__getitem__", "as_strided", "contiguous", "flatten", "narrow", "unbind", "view"}


class FakeGpu(TorchFunctionMode):
    """Charges a fixed time for each operation on the meta device. Its samples spell out a text."""

    def __init__(self, text: list[int]) -> None:
        super().__init__()
        self.correction = 0.0  # to add to the measured time
        self.launches = 0
        rolled = (torch.tensor(text).roll(-n) for n in range(len(text)))
        self._samples = deque(own.repeat(RUNNING)[:RUNNING] for own in rolled)
        self._own_seconds = 0.0  # that intercepting a call takes
        tensor = torch.empty(1, device=_META)
        began = time.thread_time()
        with self:
            for _ in range(1000):
                tensor.view(1)
        self._own_seconds = (time.thread_time() - began + self.correction) / 1000 - _VIEW_SECONDS

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name in ("__get__", "__len__"):
            return function(*args)
        began = time.thread_time()
        is_download = name == "to" and args[0].is_meta and args[1] == "cpu"
        result = self._samples[0] if is_download else function(*args, **kwargs or {})
        self._samples.rotate(-is_download)
        if is_download or name in _VIEWS or getattr(result, "is_meta", False):
            self.launches += name not in _VIEWS
            charge = _VIEW_SECONDS if name in _VIEWS else _LAUNCH_SECONDS
            self.correction += charge - (time.thread_time() - began)
        self.correction -= self._own_seconds
        return result


def _with_one_launch_each(kernels: Any) -> Any:
    """These are Triton kernels on a GPU."""
    kernels.add_gumbel_noise = lambda scores, seeds: scores.clone()
    kernels.nucleus_argmax = lambda scores, noisy, top_p: noisy.argmax(1)
    return kernels


class NoModel:
    """An executor that builds a step's inputs and samples, with no model in between."""

    encoder_seconds = 0.0

    def __init__(self, vocab_size: int) -> None:
        self.messages: list[object] = []
        self._logits = torch.empty(RUNNING, vocab_size, device=_META)
        self._token_ids = torch.empty(RUNNING, dtype=torch.int64, device=_META)
        self._launched: deque[Any] = deque()


def current_engine(model: str) -> tuple[Any, Callable[[], tuple[Any, Callable[..., None]]]]:
    """The processor, and a function that makes a new step loop with its way to add requests."""
    from foveate.models.kernels.reference import Kernels
    from foveate.workers.config.options import EngineOptions
    from foveate.workers.engine.core import EngineCore
    from foveate.workers.engine.detokenizer import TokenDecoder
    from foveate.workers.engine.input_processor import InputProcessor
    from foveate.workers.engine.request_handle import RequestHandle
    from foveate.workers.executor import StepOutput
    from foveate.workers.runner.block_tables import BlockTables
    from foveate.workers.runner.step_inputs import sampled_tokens, token_inputs
    from foveate.workers.sampling.grammar import GrammarCompiler
    from foveate.workers.sampling.sampler import Sampler
    from foveate.workers.scheduler.scheduler import Scheduler, SchedulerConfig
    from foveate.workers.startup import make_builder
    from foveate.workers.transfers import fill_placeholders, upload

    class Executor(NoModel):
        def __init__(self, vocab_size: int) -> None:
            super().__init__(vocab_size)
            self._tables = BlockTables(_META, _BLOCK_SIZE, _SCHEDULER["blocks"])
            self._sampler = Sampler(_with_one_launch_each(Kernels(_META, torch.float32)))

        def launch(self, step: Any) -> None:
            self.messages = [step]
            self._tables.update(step.block_updates)
            arrays = token_inputs(step.chunks, self._tables)
            arrays["sampled"] = sampled_tokens(step.chunks, step.sampled_chunks)
            inputs = upload(arrays, _META)
            self._tables.gather(inputs["seq_indices"], int(arrays["lengths"].max()))
            fill_placeholders(inputs["token_ids"], self._token_ids)
            if step.sampling is not None:
                self.sample(step.sampling)

        def sample(self, metadata: Any) -> None:
            self.messages.append(metadata)
            self._launched.append(self._sampler.sample(self._logits, metadata))

        def collect(self) -> StepOutput:
            return StepOutput(self._launched.popleft().wait())

    processor = make_builder(EngineOptions.parse({"model": model}), resolve_files).processor
    decoder = TokenDecoder(processor.family.tokenizer)
    grammars = GrammarCompiler(processor.load_tokenizer, frozenset([0]), decoder.skipped_ids)
    inputs = InputProcessor(processor, decoder, grammars, max_logprobs=0)

    def make() -> tuple[Any, Callable[..., None]]:
        scheduler = Scheduler(SchedulerConfig(max_encoder_rows=1, **_SCHEDULER))
        executor = Executor(processor.settings.vocab_size)
        core = EngineCore(scheduler, executor, decoder, frozenset(), _CONTEXT, True)
        return core, lambda *request: core.add_request(inputs(RequestHandle("", 1), *request, 0))

    return processor, make


def released_engine(model: str) -> tuple[Any, Callable[[], tuple[Any, Callable[..., None]]]]:
    """The same, with the modules of dc6f1cd."""
    from foveate.models.kernels.twins import Kernels
    from foveate.workers import batch_sampler
    from foveate.workers.batch_sampler import Samples
    from foveate.workers.batching import Request
    from foveate.workers.constraint import Constraint
    from foveate.workers.detokenizer import TokenTexts
    from foveate.workers.generation import Generation
    from foveate.workers.grammar import Grammars
    from foveate.workers.options import EngineOptions
    from foveate.workers.overlap import OverlappingBatcher
    from foveate.workers.scheduler import Scheduler, SchedulerConfig
    from foveate.workers.startup import draw_blueprint
    from foveate.workers.step_inputs import locate, with_carried
    from foveate.workers.transfers import Download, upload

    batch_sampler.Download = lambda tensor: Download(tensor.to("cpu"))  # it copies only from CUDA
    kernels = _with_one_launch_each(Kernels(_META, torch.float32))

    class Executor(NoModel):
        def launch(self, step: Any) -> None:
            self.messages = [step]
            inputs = upload(locate(step.chunks, _BLOCK_SIZE), _META)
            with_carried(inputs["token_ids"], self._token_ids)
            self._launched.append(Samples(self._logits, step.draws, kernels, self._token_ids))

        def collect(self) -> list[Any]:
            return self._launched.popleft().wait()

    blueprint, _ = draw_blueprint(EngineOptions.parse({"model": model}), resolve_files)
    processor = blueprint.prompt_processor()
    texts = TokenTexts(processor.family.tokenizer)
    grammars = Grammars(processor.load_tokenizer, frozenset([0]))

    def make() -> tuple[Any, Callable[..., None]]:
        scheduler = Scheduler(SchedulerConfig(max_tiles=1, **_SCHEDULER))
        executor = Executor(processor.settings.vocab_size)
        batcher = OverlappingBatcher(scheduler, executor, texts, frozenset(), _CONTEXT)

        def add(prompt: object, params: Any) -> None:
            constraint = Constraint(grammar=params.structure and grammars.start(params.structure))
            batcher.add(Request(Generation("", 1), prompt, params, 0, constraint))

        return batcher, add

    return processor, make


def add_requests(add: Callable[..., None], processor: Any, requests: str, length: int) -> None:
    """A prompt stands for an answer's earlier tokens, which cost the same in a step."""
    first, others, waiting = REQUESTS[requests]
    rng = random.Random(0)
    for number in range(RUNNING + waiting):
        count = length + number % _BLOCK_SIZE if number < RUNNING else 8
        token_ids = rng.choices(range(100, processor.settings.vocab_size // 2), k=count)
        params = SamplingParams(**(others if number else first))
        add(processor({"prompt_token_ids": token_ids}), params)


def take_turn(loop: Any, gpu: FakeGpu) -> dict[str, float]:
    """Means for one step."""
    values = loop.recorder.stats.values
    before = values["generation_tokens"]
    gpu.correction = 0.0
    gpu.launches = 0
    began = time.thread_time()
    with gpu:
        for _ in range(_STEPS_PER_TURN):
            loop.step()
    seconds = time.thread_time() - began + gpu.correction
    if values["generation_tokens"] - before != _STEPS_PER_TURN * RUNNING:
        raise RuntimeError("A step did not give every running request a token.")
    return {
        "ms": seconds * 1e3 / _STEPS_PER_TURN,
        "launches": gpu.launches / _STEPS_PER_TURN,
        "bytes": len(pickle.dumps(loop.executor.messages, protocol=5)),
    }


@torch.inference_mode()
def main() -> None:
    """Each line of the input names a case, and is answered with the results of one turn."""
    is_release = importlib.util.find_spec("foveate.workers.overlap") is not None
    processor, make = (released_engine if is_release else current_engine)(sys.argv[1])
    case = None
    for line in sys.stdin:
        if line != case:
            case = line
            gpu = FakeGpu(processor.family.tokenizer.encode(_ANSWER, False))
            loop, add = make()
            add_requests(add, processor, *json.loads(line))
            with gpu:
                for _ in range(3):
                    loop.step()
            gc.collect()  # an answer's list of tokens is old by the time that it is long
        print(json.dumps(take_turn(loop, gpu)), flush=True)


if __name__ == "__main__":
    main()
