"""Builds the executor's `Step` from the tokens that were scheduled.

The engine's core then adds the block tables and the sampling metadata.
"""

from foveate.workers.executor import Chunk, Step
from foveate.workers.scheduler.interface import SchedulerOutput
from foveate.workers.scheduler.sequence import Sequence


def make_output(
    num_tokens: dict[Sequence, int], drafts: dict[Sequence, list[int]], evict: list[int]
) -> SchedulerOutput:
    chunks: list[Chunk] = []
    step = Step(chunks, evict=evict)
    sampled: list[Sequence] = []
    for sequence, count in num_tokens.items():
        token_ids = sequence.token_ids
        start = sequence.num_computed
        end = start + count
        if start < sequence.prompt_length:
            chunk = sequence.prompt_chunk(start, end)
            _add_items_to_encode(sequence, step)
        else:
            chunk = Chunk(token_ids[start:end], start, sequence.long_rope, sequence.position_offset)
        chunk.lora_slot = sequence.lora_slot
        if end == len(token_ids):
            step.sampled_chunks.append(len(chunks))
            sampled.append(sequence)
            if drafts and sequence in drafts:
                _add_draft(sequence, drafts[sequence], chunk, step, sampled)
        chunks.append(chunk)
    return SchedulerOutput(step, num_tokens, sampled, drafts)


def _add_draft(
    sequence: Sequence, draft: list[int], chunk: Chunk, step: Step, sampled: list[Sequence]
) -> None:
    """Adds a row for each draft token. Cuts `draft` where the sequence could not go on."""
    chunk.num_drafts = sequence.sampling.check_draft(draft)
    del draft[chunk.num_drafts :]
    chunk.token_ids += draft
    step.sampled_chunks.extend(step.sampled_chunks[-1:] * len(draft))
    sampled += [sequence] * len(draft)


def _add_items_to_encode(sequence: Sequence, step: Step) -> None:
    for use, entry in sequence.pins.items():
        if not entry.encoded:
            item = sequence.prompt.items[sequence.prompt.item_uses[use].item]
            step.encode[entry.slot] = item.pixels
            step.item_rows[entry.slot] = item.rows
            if sequence.adapter:
                step.item_lora_slots[entry.slot] = sequence.lora_slot
