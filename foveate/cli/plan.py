"""`foveate plan`"""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from foveate.cli.flags import Values, flag_name, with_option_flags
from foveate.workers.config.options import EngineOptions

if TYPE_CHECKING:
    from foveate.workers.memory.advice import Suggestion
    from foveate.workers.plan_report import ImageCost, PlanReport

_POWERS = {"m": 2, "g": 3, "t": 4}


@with_option_flags
def plan(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    *,
    device_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Plan for a GPU of this size, such as 8GiB, in place of this machine. With "
            "--device cpu, for a container with this limit.",
        ),
    ] = None,
    image: Annotated[
        str | None, typer.Option(metavar="WxH", help="Also count an image, such as 1008x1344.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    engine: Values,
) -> None:
    """Show where a model's memory would go, and the context that fits. It reads no weights.

    The exit status is 1 if the model does not fit.
    """
    options = EngineOptions.parse({"model": model, **engine})
    memory = None if device_memory is None else _parse_size(device_memory)
    size = None if image is None else _parse_image_size(image, options.max_image_pixels)

    from foveate.workers.memory.hardware import Hardware
    from foveate.workers.plan_report import PlanReport

    if memory is None:
        hardware = Hardware.measure(options, options.tensor_parallel_size)
    else:
        hardware = Hardware.container(memory) if options.device == "cpu" else Hardware.gpu(memory)
    hardware.warn_of_unused_options(options)
    report = PlanReport(options, hardware, size)
    print(json.dumps(report.as_json(), indent=2) if as_json else "\n".join(_lines(report)))
    raise typer.Exit(0 if report.plan.fits else 1)


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?([mgt])(i?)b?", text.strip().lower())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2]])
    if not size:
        raise ValueError(f"--device-memory must be a size such as 8GiB or 512MB, not {text!r}.")
    return size


def _parse_image_size(text: str, max_pixels: int) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*) ?[x\u00d7] ?([1-9]\d*)", text.strip().lower())
    if match is None:
        raise ValueError(f"--image must be a width and a height such as 1008x1344, not {text!r}.")
    width, height = map(int, match.groups())
    if width * height > max_pixels:
        raise ValueError(
            f"--image {text} has more than the {max_pixels:,} pixels that the engine accepts: "
            "raise --max-image-pixels."
        )
    return width, height


def _lines(report: "PlanReport") -> Iterator[str]:
    from foveate.processors.media.pixel_budget import total_bytes
    from foveate.workers.memory.advice import budget_source, format_bytes, no_suggestion_text

    options = report.options
    hardware = report.hardware
    plan = report.plan
    kind = "GPU" if hardware.is_gpu else "CPU"
    ranks = options.tensor_parallel_size
    place = f"a {kind}" if ranks == 1 else f"the fullest of {ranks} {kind} ranks"
    dtype = str(hardware.dtype(options)).removeprefix("torch.")
    weights = report.checkpoint_quantization or options.quantization
    quantized = f", with {weights} weights" if weights else ""
    yield f"{options.model} on {place}, in {dtype}{quantized}\n"
    tokens = plan.blocks * options.kv_block_size
    step = f"a step of {plan.step.tokens:,} tokens and {_tiles(plan.tiles_per_step(options))}"
    notes = {
        "activations": step if report.estimator.is_paged else "one prompt, through transformers",
        "KV cache": f"{tokens:,} tokens of {plan.kv_bytes_per_token:,} bytes",
        "runtime": "CUDA itself" if hardware.is_gpu else "Python and torch",
        "images": "while they are decoded",
        "budget": budget_source(options, hardware),
    }
    if plan.total_bytes > sum(plan.parts.values()):
        notes["total"] = "while the weights load"
    rows = {name: size for name, size in plan.parts.items() if size}
    width = max(map(len, rows)) + 1
    for name, size in (rows | {"total": plan.total_bytes, "budget": plan.budget_bytes}).items():
        yield f"  {name:<{width}}{format_bytes(size):>11}  {notes.get(name, '')}".rstrip()
    if hardware.is_gpu:
        images = format_bytes(total_bytes(plan.image_limit_bytes))
        yield f"  {'images':<{width}}{images:>11}  of the host's memory"
    yield ""
    if report.problem is None:
        yield (
            f"It fits, with a context of {plan.max_model_len:,} tokens; "
            f"the model allows {report.estimator.max_positions:,}."
        )
        if report.max_image_tokens:
            yield (
                f"There is memory to encode an image of at most {report.max_image_tokens:,} "
                "tokens. With --detail auto, a larger one is scaled down."
            )
        is_shorter = report.context_on_ray < plan.max_supported_len and not hardware.is_gpu
        if is_shorter and not options.max_model_len:
            yield (
                f"On Ray, which leaves memory for other workers, it is {report.context_on_ray:,} "
                f"unless you give --max-model-len, of up to {plan.max_supported_len}."
            )
    else:
        yield report.problem
        yield "Each of these would work:" if report.suggestions else no_suggestion_text(hardware)
        yield from (
            f"  {_as_flags(suggestion)}, for a context of {suggestion.max_model_len:,} tokens"
            for suggestion in report.suggestions
        )
    if report.image is not None:
        yield _describe_image(report.image, plan.max_model_len)


def _as_flags(suggestion: "Suggestion") -> str:
    flags = ((flag_name(name), value) for name, value in suggestion.options.items())
    return " ".join(
        f"(without {flag})" if value is None else flag if value is True else f"{flag} {value}"
        for flag, value in flags
    )


def _describe_image(image: "ImageCost", context: int) -> str:
    reduced = " at reduced detail" if image.detail_reduced else ""
    left = f"leaves {context - image.tokens:,} for text and the answer"
    return (
        f"An image of {image.width}x{image.height} is {_tiles(image.tiles)} and {image.tokens:,} "
        f"tokens{reduced}, which {left if image.fits else 'does not fit'}."
    )


def _tiles(count: int) -> str:
    return "1 tile" if count == 1 else f"{count} tiles"
