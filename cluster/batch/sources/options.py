"""The flags that say what a job's rows are."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foveate.cluster.data.inference import RowRequest
from foveate.processors.media.pages import PageRanges, check_dpi
from foveate.processors.media.sources import ImageLimits
from foveate.workers.config.checks import check_int

# Takes an OpenAI batch line's `url`, and its `body` as JSON. The protocol is in a layer above.
RequestParser = Callable[[str | None, str], RowRequest]


@dataclass(frozen=True, slots=True, kw_only=True)
class InputOptions:
    inputs: Sequence[str]
    prompt: str | None = None
    prompt_column: str | None = None
    system_prompt: str | None = None
    image_columns: Sequence[str] = ()
    image_root: str | None = None
    id_columns: Sequence[str] = ()
    number_rows: bool = False
    encoding: str | None = None
    limit: int | None = None
    pages: str | None = None
    dpi: float | None = None
    has_pages: bool | None = None  # whether a page is a row; None leaves it to the input
    prefers_documents: bool = False  # to the tables in the same folder
    # Off for a job that the first release began, which knew no metadata files or partitions.
    detects_data_sets: bool = True
    # Off for a job that began before there was video, and for a model that takes none.
    detects_videos: bool = True
    parse_openai_request: RequestParser | None = None
    # The plan copies these from the engine's options.
    model: str = ""
    adapters: Sequence[str] = ()  # the names in `lora_modules`
    image_limits: ImageLimits = field(default_factory=ImageLimits)

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompt_column is not None:
            raise ValueError("Give --prompt or --prompt-column. A --prompt can hold {column}.")
        if self.number_rows and self.id_columns:
            raise ValueError("Give --id-column or --number-rows, not both.")
        if self.limit is not None:
            check_int("--limit", self.limit, 1)
        check_dpi(self.dpi)
        if self.pages is not None:
            PageRanges.parse(self.pages)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding {self.encoding!r}: try cp1252.") from None
