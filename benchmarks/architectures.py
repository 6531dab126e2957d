"""Runs a tiny checkpoint of every image-text architecture in the installed transformers.

Reports which backend takes it, and whether Foveate gives transformers' tokens. Fails if any differ.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from foveate import LLM, ModelError
from foveate.models.hf_backend.tower import TransformersTower
from foveate.workers.hf_backend.model_runner import GenerateRunner
from tests.support import architectures
from tests.support.checkpoints.architecture_recipes import RECIPES

NATIVE = "native"
OUR_DECODER = "our decoder"
WHOLE_MODEL = "whole model"
REFUSED = "refused"
NOT_BUILT = "not built"
CRASHED = "crashed"
_NEW_TOKENS = 6
_NOTE_LENGTH = 150


class Result(NamedTuple):
    backend: str
    same: int = 0  # prompts with transformers' tokens, and logprobs within 1e-3
    failed: int = 0  # prompts that got an error
    wrong: int = 0
    note: str = ""

    @property
    def verdict(self) -> str:
        total = self.same + self.failed + self.wrong
        if self.wrong:
            return f"WRONG for {self.wrong} of {total}"
        return f"{self.same} of {total}" if total else ""


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _describe(error: BaseException) -> str:
    traceback.print_exception(error)
    is_ours = isinstance(error, architectures.CannotBuild | ModelError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def _expected_answers(name: str, folder: Path) -> list[Any]:
    """Leaves out the prompts that transformers itself refuses, unless that is the first."""
    tiny = architectures.build(name, folder)
    answers = []
    for case in architectures.questions():
        try:
            answers.append(replace(tiny.answer(case, _NEW_TOKENS), tolerance=1e-3))
        except Exception:
            if not answers:
                raise
    return answers


def _run_on_foveate(folder: Path, answers: list[Any]) -> Result:
    log = _Warnings()
    logging.getLogger("foveate").addHandler(log)
    try:
        llm = LLM(folder, device="cpu", dtype="float32", num_threads=1)
    except ModelError as error:
        return Result(REFUSED, note=_describe(error))
    with llm:
        runner: Any = llm._engine.core.executor
        backend = OUR_DECODER if isinstance(runner._model, TransformersTower) else NATIVE
        backend = WHOLE_MODEL if isinstance(runner, GenerateRunner) else backend
        notes = [line for line in log.messages if line.endswith("used instead.")]
        # With a further prompt, an error is returned and not raised.
        prompts = [*(answer.prompt for answer in answers), answers[0].prompt]
        outputs = llm.generate(prompts, answers[0].params, use_tqdm=False)
    counts: Counter[str] = Counter()
    for answer, output in zip(answers, outputs, strict=False):
        try:
            answer.check(output)
            counts["same"] += 1
        except AssertionError as error:
            traceback.print_exception(error)
            counts["failed" if output.error else "wrong"] += 1
            notes[:0] = [output.error] if output.error else []
    note = "".join(notes[:1]).removesuffix(" The transformers backend is used instead.")
    return Result(backend, counts["same"], counts["failed"], counts["wrong"], note)


def _child(name: str, folder: Path, pipe: Connection, arguments: argparse.Namespace) -> None:
    """Sends what would be true if it died now, and then the result."""
    if not arguments.verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    else:
        logging.getLogger("foveate").setLevel(logging.DEBUG)
        logging.getLogger("foveate").addHandler(logging.StreamHandler())
    limit = int(arguments.memory_gb * 1e9)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CPU, (arguments.seconds, arguments.seconds))
    pipe.send(Result(NOT_BUILT, note="it passed the limit of time or memory"))
    try:
        answers = _expected_answers(name, folder)
    except Exception as error:
        note = _describe(error)
        if not isinstance(error, architectures.CannotBuild):
            note = f"transformers fails on the shrunk config, with {note}"
        pipe.send(Result(NOT_BUILT, note=note))
        return
    pipe.send(Result(CRASHED, note="it passed the limit of time or memory"))
    try:
        pipe.send(_run_on_foveate(folder, answers))
    except Exception as error:
        pipe.send(Result(CRASHED, note=_describe(error)))


def _in_child(name: str, arguments: argparse.Namespace) -> Result:
    context = multiprocessing.get_context("fork")
    results, pipe = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(name, Path(folder), pipe, arguments))
        child.start()
        child.join(10 * arguments.seconds)  # for a child that waits, and so uses no CPU time
        child.kill()
        child.join()
    result = Result(NOT_BUILT, note="its process did not start")
    while results.poll():
        result = results.recv()
    note = " ".join(result.note.replace(f"{folder}/", "").replace("|", "/").split())
    return result._replace(note=note if arguments.verbose else note[:_NOTE_LENGTH])


def main() -> int:
    known = sorted({*MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, *RECIPES})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; all by default")
    parser.add_argument("--seconds", type=int, default=40, help="of CPU time, for each")
    parser.add_argument("--memory-gb", type=float, default=6, help="for each")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks and warnings")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"transformers has no image-text model {min(unknown)}")
    torch.set_num_threads(1)  # a forked child cannot use its parent's thread pool
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    # Imported once here, and not in each child.
    _ = transformers.AutoProcessor, transformers.LlamaModel, transformers.CLIPImageProcessorPil

    print(f"transformers {transformers.__version__}\n")
    print("| Model type | Backend | Prompts with transformers' tokens | Note |\n|---|---|--:|---|")
    results = []
    for name in arguments.names or known:
        results.append(result := _in_child(name, arguments))
        print(f"| `{name}` | {result.backend} | {result.verdict} | {result.note} |", flush=True)
    counts = Counter(result.backend for result in results)
    wrong = sum(bool(result.wrong) for result in results)
    print("\n" + ", ".join(f"{name}: {count}" for name, count in counts.items()), f"wrong: {wrong}")
    return int(bool(wrong or counts[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())
