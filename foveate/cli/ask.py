"""`foveate ask`"""

import contextlib
import logging
from typing import Annotated

import typer

from foveate.cli.flags import Values, with_option_flags
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams, with_overrides

logger = logging.getLogger(__name__)


@with_option_flags
def ask(
    images: Annotated[list[str] | None, typer.Argument(help="Paths or URLs, also of PDFs.")] = None,
    *,
    prompt: Annotated[str, typer.Option(help="The question.")],
    pages: Annotated[str | None, typer.Option(help="Pages of each document, as 1-3,7,10-.")] = None,
    dpi: Annotated[float | None, typer.Option(help="For PDFs. Default: the model's size.")] = None,
    engine: Values,
    sampling: Values,
) -> None:
    """Stream one answer about some images or documents."""
    from foveate.processors.documents import expand_documents
    from foveate.processors.media.images import open_image
    from foveate.processors.media.pages import PageRanges, check_dpi
    from foveate.processors.prompts import ImageInput, ask_about

    # Checks the arguments before the model loads.
    options = EngineOptions.parse(engine)
    SamplingParams(**sampling)
    check_dpi(dpi)
    if pages is not None:
        PageRanges.parse(pages)
    local = [ImageInput(path, pages=pages, dpi=dpi) for path in images or () if "://" not in path]
    for group in expand_documents(local, options.image_limits, max_images=None):
        for image in group:
            open_image(image.source, options.image_limits)

    from foveate.cluster.launch import start_engine

    with contextlib.closing(start_engine(options)) as llm_engine:
        params = with_overrides(llm_engine.default_params, sampling)
        handle = llm_engine.submit(ask_about(images or (), prompt, pages=pages, dpi=dpi), params)
        started = False
        for piece in handle.stream():
            text = piece.text if started else piece.text.lstrip()
            started = started or bool(text)
            print(text, end="", flush=True)
        output = handle.result()
    print()
    if output.detail_reduced:
        logger.warning("The images were given less detail, to fit the context.")
    if output.outputs[0].finish_reason == "length":
        logger.warning("The answer was cut off by max_tokens or the context's end.")
    if output.outputs[0].finish_reason == "repetition":
        logger.warning("The answer was ended by repetition_detection, as it began to loop.")
