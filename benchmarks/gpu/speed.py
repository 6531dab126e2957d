"""Time to first token, images/s, and tokens/s by kind of request, of Foveate or of a peer."""

import importlib.util
import itertools
import secrets
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image

from benchmarks.gpu.models import RANDOM_MODELS, checkpoint
from benchmarks.gpu.runner import Context
from benchmarks.support.random_models import bytes_per_token
from foveate import LLM, ModelError, SamplingParams
from foveate.models.families.loader import read_model_config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.workers.memory.devices import default_dtype

IMAGES_TABLE = "Requests with an image"
DECODE_TABLE = "Decoding, after short prompts"
QUESTION = "Describe this image in detail."
_SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3}
# As fields of SamplingParams, and of a request to vLLM. The grammar allows no early end.
KINDS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": _SAMPLED,
    "penalised": _SAMPLED | _PENALTIES,
    "grammar": {"structured_outputs": {"regex": "([a-z]+ ){300}"}, "ignore_eos": False},
}
# Of one weight, with its share of the scales.
_WEIGHT_BYTES = {"int8": 1, "w8a8": 1, "fp8": 1, "int4": 0.5 + 3 / 128}


class Work(NamedTuple):
    runs: int = 3  # of one request, after a warm-up
    new_tokens: int = 128
    images: int = 32  # submitted together
    tokens_per_image: int = 32
    image_size: tuple[int, int] = (1024, 768)
    sequences: tuple[int, ...] = (1, 32, 256)


def work_of(context: Context) -> Work:
    return Work(1, 6, 2, 2, (60, 40), (1, 3)) if context.rehearsal else Work()


class Request(NamedTuple):
    text: str
    image: Image.Image | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        images = [{"type": "image", "image": self.image}] if self.image else []
        return [{"role": "user", "content": [*images, {"type": "text", "text": self.text}]}]


class Answered(NamedTuple):
    seconds: float
    tokens: int  # of all the answers
    prompt_tokens: int  # of the first request


class Engine(Protocol):
    def answer(self, requests: list[Request], tokens: int, kind: str = "greedy") -> Answered:
        """Submits the requests together, and waits for them all."""


def image_requests(work: Work, count: int) -> list[Request]:
    """No image repeats, so no cache helps. Each is smooth, as a photograph is for JPEG."""
    blocks = np.random.default_rng().integers(0, 256, (count, 48, 64, 3), np.uint8)
    return [Request(QUESTION, Image.fromarray(own).resize(work.image_size)) for own in blocks]


def text_requests(count: int) -> list[Request]:
    return [Request(f"{secrets.token_hex(2)}: Tell a story.") for _ in range(count)]


class LocalEngine(NamedTuple):
    llm: LLM

    def answer(self, requests: list[Request], tokens: int, kind: str = "greedy") -> Answered:
        fields = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | KINDS[kind]
        params = SamplingParams(**fields)
        conversations = [request.messages for request in requests]
        began = time.perf_counter()
        outputs = self.llm.chat(conversations, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(errors[0])
        generated = sum(len(output.outputs[0].token_ids) for output in outputs)
        return Answered(seconds, generated, len(outputs[0].prompt_token_ids))


class PeerEngine:
    def __init__(self, url: str, model: str | None) -> None:
        from benchmarks.support import client

        self._client = client.Client(url, model)
        self.model = self._client.model

    def answer(self, requests: list[Request], tokens: int, kind: str = "greedy") -> Answered:
        from benchmarks.support.client import data_url, question

        bodies = [
            question(image and data_url(image, "JPEG"), text, tokens, stream=False) | KINDS[kind]
            for text, image in requests
        ]
        began = time.perf_counter()
        timings = self._client.send(bodies, len(bodies))
        seconds = time.perf_counter() - began
        if errors := [timing.error for timing in timings if timing.error]:
            raise RuntimeError(errors[0])
        return Answered(seconds, sum(t.tokens for t in timings), timings[0].prompt_tokens)


def time_images(
    context: Context, engine: Engine, names: dict[str, str], limit: Callable[[float], float] | None
) -> None:
    """`limit` gives the most tokens/s that the memory's bandwidth allows at a context length."""
    work = work_of(context)

    def median(runs: int, images: int, tokens: int) -> Answered:
        answers = [engine.answer(image_requests(work, images), tokens) for _ in range(1 + runs)]
        return statistics.median_low(answers[1:])  # the first is a warm-up

    first = median(work.runs, 1, 1)
    whole = median(work.runs, 1, work.new_tokens)
    batch = median(1, work.images, work.tokens_per_image)
    rate = (whole.tokens - first.tokens) / (whole.seconds - first.seconds)
    most = limit and limit(first.prompt_tokens + work.new_tokens / 2)
    row = {
        "Prompt tokens": first.prompt_tokens,
        "First token, ms": first.seconds * 1000,
        "Tokens/s": rate,
        "Of the limit": most and f"{rate / most:.0%} of {most:.0f}",
        "Images/s": work.images / batch.seconds,
    }
    context.report(IMAGES_TABLE, names | row)


def _time_decoding(
    context: Context, engine: Engine, names: dict[str, str], kinds: list[str]
) -> None:
    work = work_of(context)
    for kind, sequences in itertools.product(kinds, work.sequences):
        engine.answer(text_requests(sequences), 4, kind)  # a warm-up
        answered = engine.answer(text_requests(sequences), work.new_tokens, kind)
        row = {
            "Requests": kind,
            "Sequences": sequences,
            "Tokens/s": answered.tokens / answered.seconds,
            "A step, ms": answered.seconds * 1000 * sequences / answered.tokens,
        }
        context.report(DECODE_TABLE, names | row)


def time_foveate(context: Context, model: str, options: dict[str, str]) -> None:
    """Starts from decoded images, so it includes tiling and detokenizing."""
    names = {"Model": model, "Engine": ", ".join(["Foveate", *map("=".join, options.items())])}
    folder = checkpoint(context, model) if model in RANDOM_MODELS else model
    limit = decode_limit(context, model, options) if model in RANDOM_MODELS else None
    kinds = ["greedy"] if options else list(KINDS)
    if not options and importlib.util.find_spec("llguidance") is None:
        kinds.remove("grammar")
        context.report(DECODE_TABLE, names | {"Requests": "grammar: not run, without llguidance"})
    if context.rehearsal:
        options = options | {"kv_cache_dtype": "auto"}  # a CPU has no other
    try:
        llm = LLM(folder, device=str(context.device), max_num_seqs=256, **options)
    except ModelError as error:
        if "does not fit" not in str(error):
            raise
        context.report(IMAGES_TABLE, names | {"First token, ms": "does not fit"})
        return
    with llm:
        time_images(context, LocalEngine(llm), names, limit)
        _time_decoding(context, LocalEngine(llm), names, kinds)


def time_peer(context: Context, url: str, model: str | None) -> None:
    """Unlike Foveate's, these times include HTTP and decoding a JPEG."""
    peer = PeerEngine(url, model)
    names = {"Model": peer.model, "Engine": url}
    time_images(context, peer, names, None)
    _time_decoding(context, peer, names, list(KINDS))


def decode_limit(context: Context, model: str, options: dict[str, str]) -> Callable[[float], float]:
    """Call while the device has room for the measurement."""
    config = read_model_config(Checkpoint(checkpoint(context, model)))
    rate = _bandwidth(context.device, 2**20 if context.rehearsal else 2**28)
    size = default_dtype(context.device).itemsize
    weight_size: Any = _WEIGHT_BYTES.get(options.get("quantization", ""), size)
    cached_size = 1 if options.get("kv_cache_dtype") == "fp8" else size
    return lambda tokens: rate / bytes_per_token(config, tokens, weight_size, cached_size)


def _bandwidth(device: torch.device, size: int) -> float:
    """In bytes/s, measured by a copy that is far larger than any cache."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)

    def copy() -> None:
        for _ in range(20):
            target.copy_(source)

    return 20 * 2 * size / min(seconds_of(copy, device) for _ in range(3))


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    def settled() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = settled()
    run()
    return settled() - began
