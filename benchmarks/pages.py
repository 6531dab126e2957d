"""Converts PDF pages with granite-docling: with and without drafts, and beside transformers."""

import argparse
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from benchmarks.support.token_clock import TokenClock
from foveate import LLM, SamplingParams
from foveate.processors.layout import ProcessedPrompt
from foveate.processors.media.pages import Page
from foveate.processors.prompts import Chat
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.memory.machine import usable_cores

MODEL = "ibm-granite/granite-docling-258M"
QUESTION = "Convert this page to docling."
# Text-rich pages of the pypdf project's sample files: prose, a list with a table, and two columns.
PAGES = ("pdflatex-4-pages.pdf:1", "google-doc-document.pdf:1", "multicolumn.pdf:1")
# Prose in the same language, so that short matches occur and then go wrong.
USELESS = (Path(__file__).parents[1] / "LICENSE").read_text()
_BATCH_TOKENS = 48


class Run(NamedTuple):
    first_token: float  # seconds
    decode: float
    token_ids: list[int]
    accepted: int = 0  # draft tokens
    drafted: int = 0


def _chat(image: object) -> Chat:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return Chat(messages=[{"role": "user", "content": parts}])


def _run_foveate(engine: LLMEngine, prompt: Any, params: SamplingParams) -> Run:
    before = engine.stats().values
    handle = engine.submit(prompt, params)
    token_ids = handle.result().outputs[0].token_ids
    times = handle.times
    decode = time.monotonic() - times.first_token
    after = engine.stats().values
    names = ("spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens")
    counts = (int(after[name] - before[name]) for name in names)
    return Run(times.first_token - times.arrived, decode, token_ids, *counts)


@functools.cache
def _peer() -> tuple[Any, Any]:
    from transformers import AutoModelForImageTextToText, AutoProcessor, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return AutoProcessor.from_pretrained(MODEL, backend="pil"), model


def _run_transformers(image: Image.Image, max_tokens: int, split: bool = True) -> Run:
    processor, model = _peer()
    processor.image_processor.do_image_splitting = split
    text = processor.apply_chat_template(_chat(None).messages, add_generation_prompt=True)
    clock = TokenClock()
    inputs = processor(text=text, images=[image], return_tensors="pt")
    (tokens,) = model.generate(
        **inputs,
        do_sample=False,
        use_cache=True,
        max_new_tokens=max_tokens,
        logits_processor=[clock],
    )
    token_ids = tokens[inputs["input_ids"].shape[1] :].tolist()
    return Run(clock.times[0], clock.times[-1] - clock.times[0], token_ids)


def _run_batch(engine: LLMEngine, prompts: list[ProcessedPrompt]) -> tuple[float, list[list[int]]]:
    params = SamplingParams(temperature=0, max_tokens=_BATCH_TOKENS)
    began = time.perf_counter()
    handles = [engine.submit(prompt, params) for prompt in prompts]
    token_ids = [handle.result().outputs[0].token_ids for handle in handles]
    return time.perf_counter() - began, token_ids


def _continued(prompt: ProcessedPrompt, answer: list[int], fraction: float) -> ProcessedPrompt:
    """The prompt and a part of its answer, all of which the prefix cache holds."""
    length = int(fraction * max(len(answer) - _BATCH_TOKENS, 0))
    return replace(prompt, token_ids=prompt.token_ids + answer[:length])


def _same_tokens(run: Run, expected: Run) -> str:
    pairs = zip(run.token_ids, expected.token_ids, strict=False)
    same = next((n for n, (own, other) in enumerate(pairs) if own != other), None)
    return f"{len(run.token_ids) if same is None else same:,} of {len(expected.token_ids):,}"


def _print_page(name: str, runs: dict[str, Run]) -> None:
    plain = runs["no drafts"]
    for label, run in runs.items():
        is_cold = label in ("text layer", "transformers")  # the others hit the prefix cache
        cells = (
            name,
            label,
            f"{run.first_token:.1f}" if is_cold else "",
            f"{run.decode:.1f}",
            f"{run.decode / plain.decode:.2f}",
            f"{run.accepted:,} of {run.drafted:,}" if run.drafted else "",
            f"{run.first_token + run.decode:.1f}" if is_cold else "",
            _same_tokens(run, plain),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def _print_batches(
    engine: LLMEngine, answers: list[tuple[ProcessedPrompt, list[int]]], sizes: list[int]
) -> None:
    print("\n| Batch | No drafts, s | Text layer, s | Ratio | Same answers |")
    print("|--:|--:|--:|--:|--:|")
    for size in sizes:
        prompts = [_continued(*answers[n % len(answers)], n / size) for n in range(size)]
        bare = [replace(prompt, text_layer="") for prompt in prompts]
        # In this order, so that a drift of the machine's speed affects both alike.
        times, tokens = zip(
            *(_run_batch(engine, own) for own in (bare, prompts, prompts, bare)), strict=True
        )
        plain = min(times[0], times[3])
        drafted = min(times[1:3])
        same = sum(own == other for own, other in zip(*tokens[:2], strict=True))
        print(
            f"| {size} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} | {same} of {size} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pages", description=__doc__)
    parser.add_argument("folder", type=Path, help="of the PDFs")
    parser.add_argument("--pages", nargs="+", default=PAGES, metavar="FILE:PAGE")
    parser.add_argument("--peer-pages", type=int, default=2, help="how many transformers converts")
    parser.add_argument("--batches", nargs="*", type=int, default=[8, 32])
    parser.add_argument("--max-tokens", type=int, default=4096)
    arguments = parser.parse_args()
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    blank = Image.new("RGB", (64, 64), "white")
    spawn = multiprocessing.get_context("spawn")
    with LLM(MODEL, device="cpu", dtype="float32") as llm, ProcessPoolExecutor(1, spawn) as peer:
        engine: Any = llm._engine
        warm_up = replace(_chat(blank), mm_processor_kwargs={"do_image_splitting": False})
        _run_foveate(engine, warm_up, replace(params, max_tokens=4))
        if arguments.peer_pages:
            peer.submit(_run_transformers, blank, 4, split=False).result()
        print(
            "| Page | Run | First token, s | Decode, s | Ratio | Drafts accepted | Total, s "
            "| Same tokens |\n|---|---|--:|--:|--:|--:|--:|--:|"
        )
        answers = []
        for index, name in enumerate(arguments.pages):
            file, _, number = name.rpartition(":")
            chat = _chat(Page(arguments.folder / file, int(number)))
            runs = {"text layer": _run_foveate(engine, chat, params)}
            prompt = engine.processor(chat, params.max_tokens)
            bare = replace(prompt, text_layer="")
            runs["no drafts"] = _run_foveate(engine, bare, params)
            runs["useless draft"] = _run_foveate(engine, bare, replace(params, prediction=USELESS))
            if index < arguments.peer_pages:
                # The same pixels. Only Foveate's time includes rendering them.
                _, planned = engine.processor._plan_prompt(chat, params.max_tokens, True)
                pixels = planned.images[0].source.decode()
                job = peer.submit(_run_transformers, pixels, arguments.max_tokens)
                runs["transformers"] = job.result()
            _print_page(name, runs)
            answers.append((prompt, runs["no drafts"].token_ids))
        _print_batches(engine, answers, arguments.batches)


if __name__ == "__main__":
    main()
