"""`foveate ask`"""

import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Annotated

import typer

from foveate.cli.flags import Values, with_option_flags
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams, with_overrides

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing torch makes many objects that never die, and each collection scans them all."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@with_option_flags
def ask(
    images: Annotated[
        list[str] | None, typer.Argument(help="Paths or URLs, also of PDFs and videos.")
    ] = None,
    *,
    prompt: Annotated[str, typer.Option(help="The question.")],
    pages: Annotated[str | None, typer.Option(help="Pages of each document, as 1-3,7,10-.")] = None,
    dpi: Annotated[float | None, typer.Option(help="For PDFs. Default: the model's size.")] = None,
    engine: Values,
    sampling: Values,
) -> None:
    """Stream one answer about some images, documents or videos."""
    from foveate.processors.documents import expand_documents
    from foveate.processors.media.images import open_image
    from foveate.processors.media.pages import PageRanges, check_dpi
    from foveate.processors.media.sources import resolve_source
    from foveate.processors.prompts import ImageInput, VideoInput, ask_about
    from foveate.processors.questions import mark_videos

    # Checks the arguments before the model loads.
    options = EngineOptions.parse(engine)
    SamplingParams(**sampling)
    check_dpi(dpi)
    if pages is not None:
        PageRanges.parse(pages)
    sources = mark_videos(images or (), reads_files=True)
    for path, source in zip(images or (), sources, strict=True):
        if "://" in path:
            continue
        if isinstance(source, VideoInput):
            resolve_source(path, options.image_limits, "video")
            continue
        document = ImageInput(path, pages=pages, dpi=dpi)
        for image in expand_documents([document], options.image_limits, max_images=None)[0]:
            open_image(image.source, options.image_limits)

    with _without_garbage_collection():
        from foveate.cluster.launch import start_engine

    with contextlib.closing(start_engine(options)) as llm_engine:
        params = with_overrides(llm_engine.default_params, sampling)
        handle = llm_engine.submit(ask_about(sources, prompt, pages=pages, dpi=dpi), params)
        started = False
        for piece in handle.stream():
            text = piece.text if started else piece.text.lstrip()
            started = started or bool(text)
            print(text, end="", flush=True)
        output = handle.result()
    print()
    if output.detail_reduced:
        has_video = any(isinstance(source, VideoInput) for source in sources)
        change = "video was given fewer frames or" if has_video else "images were given"
        logger.warning("The %s less detail, to fit the context.", change)
    if output.outputs[0].finish_reason == "length":
        logger.warning("The answer was cut off by max_tokens or the context's end.")
    if output.outputs[0].finish_reason == "repetition":
        logger.warning("The answer was ended by repetition_detection, as it began to loop.")
