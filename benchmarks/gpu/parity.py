"""Each native family end to end in 16 bits, against transformers on the same device.

16-bit rounding changes which token is best, so tokens are not compared. transformers is made to
take Foveate's tokens, in float32 for the truth, and in 16 bits for the error that rounding alone
explains. For a family that transformers lacks, the truth is the publisher's recorded answer, and
the reference kernels show that error.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.gpu.models import checkpoint
from benchmarks.gpu.runner import Context, file_name
from benchmarks.gpu.tasks import QWEN
from foveate import LLM, RequestOutput
from foveate.models.families.registry import Family, native_family
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.workers import loading
from foveate.workers.memory.devices import default_dtype
from tests.support.answers import Expected, greedy
from tests.support.checkpoints import idefics3, qwen_vl
from tests.support.checkpoints.built import BUILDERS, questions
from tests.support.checkpoints.recipes import CARRIED, NAMES, load_cases, materialize
from tests.support.pictures import picture

_ALLOWED_RATIO = 3  # of the mean errors
_TOP = 5  # logprobs that are compared at each step
_MISSING = 1.0  # the error of a recorded token that is not among them
_KV_CACHE_BYTES = 2**28
_RECORDED_CASES = 6

Inputs = dict[str, torch.Tensor]


def tiny(context: Context, family: Family) -> None:
    scratch = context.scratch / file_name(context.task)
    for name in NAMES:
        if _family_of(CARRIED / name / "checkpoint") == family:
            folder = materialize(CARRIED / name, scratch / name)
            cases = load_cases(CARRIED / name)[: 2 if context.rehearsal else _RECORDED_CASES]
            if hasattr(transformers, family.architecture):
                _recipe_with_transformers(context, family.model_type, folder, cases)
            else:
                _with_the_publisher(context, family.model_type, folder, cases)
            return
    for folder, open_reference in _built_checkpoints(scratch, family):
        if _family_of(folder) == family:
            cases = questions()[1 : 3 if context.rehearsal else None]
            _with_transformers(context, family.model_type, folder, open_reference(folder), cases)
            return
    raise LookupError(
        f"tests/support/checkpoints/built.py builds no checkpoint of {family.architecture}"
    )


def real_size(context: Context) -> None:
    """The real models' head sizes and widths have other kernels than the tiny ones'."""
    folder = checkpoint(context, QWEN)
    cases = [idefics3.Case("What is this?", [picture(640, 480)]), idefics3.Case("Say something.")]
    _with_transformers(context, QWEN, folder, qwen_vl.reference(folder), cases)


def _family_of(folder: Path) -> Family | None:
    return native_family(Checkpoint(folder).config)


def _built_checkpoints(scratch: Path, family: Family) -> Iterator[tuple[Path, Callable[..., Any]]]:
    """Saves them one by one, those named like the family first."""
    builders = {"idefics3": (idefics3.save_tiny_checkpoint, idefics3.Reference), **BUILDERS}
    wanted = family.model_type
    for name in sorted(builders, key=lambda name: (name != wanted, name[:5] != wanted[:5])):
        save, open_reference = builders[name]
        save(scratch / name)
        yield scratch / name, open_reference


def _with_transformers(
    context: Context, name: str, folder: Path, reference: Any, cases: list[idefics3.Case]
) -> None:
    prompts = [reference.prompt(case) for case in cases]
    _compare(context, name, folder, reference.model, prompts, list(map(reference.inputs, cases)))


def _recipe_with_transformers(
    context: Context, name: str, folder: Path, cases: list[Expected]
) -> None:
    reference = idefics3.Reference(folder)
    prompts = [case.prompt for case in cases]
    process = partial(reference.processor, return_tensors="pt")
    inputs = [
        process(text=prompt["prompt"], images=prompt["multi_modal_data"]["image"] or None)
        for prompt in prompts
    ]
    _compare(context, name, folder, reference.model, prompts, inputs)


def _compare(
    context: Context, name: str, folder: Path, model: Any, prompts: list[Any], inputs: list[Inputs]
) -> None:
    outputs = _answers(context, folder, prompts, 3 if context.rehearsal else 16)
    for output, own in zip(outputs, inputs, strict=True):
        if output.prompt_token_ids != own["input_ids"][0].tolist():
            raise AssertionError("the prompt's tokens are not transformers'")
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    ours = torch.tensor([entry.logprob for step in steps for entry in step.values()])

    def logprobs() -> torch.Tensor:
        rows = torch.cat([_forced(model, *pair) for pair in zip(inputs, outputs, strict=True)])
        return torch.cat([row[list(step)] for row, step in zip(rows, steps, strict=True)])

    torch.backends.cudnn.allow_tf32 = False  # or a patch embedding would not be float32
    model.to(context.device)
    truth = logprobs()
    for parameter in model.parameters():  # not `to`, which would round the rope's frequencies too
        parameter.data = parameter.data.to(_dtype(context))
    errors = (float((own - truth).abs().mean()) for own in (ours, logprobs()))
    _judge(context, name, "transformers", *errors)


def _forced(model: Any, inputs: Inputs, output: RequestOutput) -> torch.Tensor:
    """transformers' logprobs before each of the output's tokens."""
    token_ids = output.outputs[0].token_ids
    start = len(output.prompt_token_ids)
    moved = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }
    result = model.generate(
        **moved,
        do_sample=False,
        max_new_tokens=len(token_ids),
        prefix_allowed_tokens_fn=lambda _, so_far: [token_ids[len(so_far) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(result.logits).float().log_softmax(-1).cpu()


def _with_the_publisher(context: Context, name: str, folder: Path, cases: list[Expected]) -> None:
    def error(**options: Any) -> float:
        """Over each answer's tokens up to the first that is not the publisher's."""
        tokens = 3 if context.rehearsal else max(len(case.token_ids) for case in cases)
        outputs = _answers(context, folder, [case.prompt for case in cases], tokens, **options)
        errors = []
        for case, output in zip(cases, outputs, strict=True):
            answer = output.outputs[0]
            recorded = zip(case.token_ids, case.logprobs, strict=True)
            steps = zip(recorded, answer.token_ids, answer.logprobs, strict=False)
            for (token, expected), chosen, step in steps:
                errors.append(abs(step[token].logprob - expected) if token in step else _MISSING)
                if chosen != token:
                    break
        return statistics.mean(errors)

    ours = error()
    with mock.patch.object(loading, "select_kernels", lambda *given: Kernels(*given[:2])):
        _judge(context, name, "the reference kernels", ours, error(enforce_eager=True))


def _dtype(context: Context) -> torch.dtype:
    return torch.bfloat16 if context.rehearsal else default_dtype(context.device)


def _answers(
    context: Context, folder: Path, prompts: list[Any], tokens: int, **options: Any
) -> list[RequestOutput]:
    with LLM(
        folder,
        device=str(context.device),
        dtype=str(_dtype(context)).removeprefix("torch."),
        model_impl="native",
        max_num_seqs=8,
        max_num_batched_tokens=512,
        kv_cache_memory_bytes=_KV_CACHE_BYTES,
        **options,
    ) as llm:
        outputs = llm.generate(prompts, greedy(tokens, logprobs=_TOP), use_tqdm=False)
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(errors[0])
    return outputs


def _judge(context: Context, name: str, yardstick: str, error: float, usual: float) -> None:
    row = {"Family": name, "Foveate": error, "Compared with": yardstick, "Its error": usual}
    context.report(f"Mean error of a logprob in {_dtype(context)}", row)
    if not error <= _ALLOWED_RATIO * usual:
        raise AssertionError(f"the error is {error:.3g}, and that of {yardstick} is {usual:.3g}")
