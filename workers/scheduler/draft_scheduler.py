"""Fills what is left of a step with draft tokens. A draft never delays or preempts a sequence."""

from collections.abc import Collection

from foveate.workers.drafts.policy import LOWEST_CHANCE, DraftPolicy
from foveate.workers.scheduler.kv_cache_manager import KVCacheManager
from foveate.workers.scheduler.sequence import Sequence

# A step that waits for its tokens leaves a GPU idle, so drafts must add at least this share.
_GAIN_TO_WAIT = 0.25


class DraftScheduler:
    def __init__(self, policy: DraftPolicy, rope_switch: int | None) -> None:
        self._policy = policy
        self._rope_switch = rope_switch

    def schedule(
        self, scheduled: Collection[Sequence], spare_tokens: int, kv_cache: KVCacheManager
    ) -> dict[Sequence, list[int]]:
        """Returns the drafts for a step of these sequences, and allocates their KV slots."""
        rows = len(scheduled)
        room = min(spare_tokens, self._policy.max_rows - rows)
        if room <= 0:
            return {}
        offers = {
            sequence: sequence.drafter.draft()
            for sequence in scheduled
            if sequence.drafter
            and sequence.prompt_length <= sequence.num_computed == len(sequence.token_ids) - 1
            and sequence.token_ids[-1] >= 0  # not a placeholder
            and sequence.drafter.update(sequence.token_ids) >= LOWEST_CHANCE
        }
        drafts = {}
        for sequence, draft in self._policy.choose(offers, rows, room).items():
            wanted = min(len(draft), self._max_length(sequence) - len(sequence.token_ids))
            if count := kv_cache.allocate_drafts(sequence, wanted):
                drafts[sequence] = draft[:count]
        return drafts

    def is_worth_waiting(self, sampled: Collection[Sequence]) -> bool:
        """Whether the next step should wait for the tokens of these, which its drafts follow."""
        rows = len(sampled)
        if rows >= self._policy.max_rows:
            return False
        gain = sum(
            sum(sequence.drafter.draft().chances[1:])  # the first is the token in flight
            for sequence in sampled
            if sequence.drafter and sequence.drafter.update(sequence.token_ids)
        )
        return min(gain, self._policy.max_rows - rows) > max(1, _GAIN_TO_WAIT * rows)

    def _max_length(self, sequence: Sequence) -> int:
        """The most tokens, drafts included, after which this step may sample one more."""
        if self._rope_switch is None or sequence.long_rope:
            return sequence.max_length - 1
        return min(sequence.max_length - 1, self._rope_switch)
