"""Asks the ranks for the logprobs of prompt tokens, and writes them to the requests' outputs."""

from collections.abc import Iterable, Mapping

from foveate.workers.engine.output_processor import OutputProcessor
from foveate.workers.executor import PromptTargets
from foveate.workers.sampling.metadata import TokenLogprob
from foveate.workers.scheduler.interface import SchedulerOutput
from foveate.workers.scheduler.sequence import Sequence


def prompt_targets(scheduled: SchedulerOutput) -> list[PromptTargets]:
    targets = []
    for index, (sequence, count) in enumerate(scheduled.num_tokens.items()):
        if sequence.needs_prompt_logprobs:
            first = sequence.num_computed + 1
            if token_ids := sequence.prompt.token_ids[first : first + count]:
                num_logprobs = sequence.sampling.params.prompt_logprobs or 0
                targets.append(PromptTargets(index, first, token_ids, num_logprobs))
    return targets


def deliver_prompt_logprobs(
    scheduled: SchedulerOutput,
    logprobs: Iterable[list[TokenLogprob]],
    outputs: Mapping[Sequence, OutputProcessor],
) -> None:
    """`logprobs` has an entry for each token of the step's targets, in order."""
    sequences = list(scheduled.num_tokens)
    entries = iter(logprobs)
    for targets in scheduled.step.prompt_targets:
        own = [next(entries) for _ in targets.token_ids]
        if output := outputs.get(sequences[targets.chunk]):  # None after an abort
            output.set_prompt_logprobs(targets.first, own)
