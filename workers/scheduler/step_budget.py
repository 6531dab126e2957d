"""What is left of a step while it is being scheduled."""

from dataclasses import dataclass, field

from foveate.workers.scheduler.encoder_cache import EncoderCache
from foveate.workers.scheduler.sequence import Sequence


@dataclass(slots=True)
class StepBudget:
    """The tokens and encoder rows that a step has left, and what has been scheduled so far."""

    tokens: int
    encoder_rows: int
    may_exceed_rows: bool = True  # only the first sequence that encodes may
    has_long_span: bool = False  # one that is longer than its share of the tokens
    scheduled: dict[Sequence, int] = field(default_factory=dict)
    pending_hashes: set[bytes] = field(default_factory=set)  # of blocks that are being prefilled

    def prompt_chunk_end(self, sequence: Sequence, end: int, encoder_cache: EncoderCache) -> int:
        """Moves a chunk's end to where the encoder's budget reaches, and out of any span.

        What cannot be split still runs. So a step may exceed its tokens by one bidirectional span,
        and its encoder rows by the items that one sequence needs to advance at all: a large image,
        or a row of stitched tiles in which a cached prefix ends.
        """
        start = sequence.num_computed
        first_span = sequence.span_across(start + 1)
        shortest = first_span.end if first_span else start + 1
        if end == start or (end < shortest and self.has_long_span):
            return start
        end = max(end, shortest)
        new_rows: dict[bytes, int] = {}
        for use in sequence.prompt.item_uses:
            item = sequence.prompt.items[use.item]
            if use.start >= end:
                break
            if use.end <= start or item.key in encoder_cache or item.key in new_rows:
                continue
            must_run = self.may_exceed_rows and (use.start < shortest or not new_rows)
            new_rows[item.key] = item.rows
            if sum(new_rows.values()) > self.encoder_rows and not must_run:
                end = use.start
        span = sequence.span_across(end)
        return max(start, span.start if span else end)
