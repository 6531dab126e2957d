"""Chooses the draft tokens with which a step is expected to give the most tokens per second."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from foveate.workers.drafts.drafter import Draft

Key = TypeVar("Key")

LOWEST_CHANCE = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftPolicy:
    """Models a step's time, in units of the time that reading the weights takes.

    The model is fixed, not measured while running, so that the same requests give the same steps.
    """

    max_rows: int = 0  # a step that samples this many rows takes no more drafts
    free_rows: int = 1  # whose arithmetic is hidden behind reading the weights
    sequence_cost: float = 0.0  # reading one sequence's KV cache
    draft_cost: float = 0.0  # the extra work for a sequence that has a draft

    def choose(self, drafts: Mapping[Key, Draft], rows: int, room: int) -> dict[Key, list[int]]:
        """Takes the likeliest tokens first. The step has `rows`, and `room` for more."""
        offers = [
            (chance, key)
            for key, draft in drafts.items()
            for chance in draft.chances
            if chance >= LOWEST_CHANCE
        ]
        offers.sort(key=lambda offer: -offer[0])
        expected = float(rows)
        best_rate = expected / self._step_time(rows, 0, 0)
        best_count = 0
        drafting = set()
        for count, (chance, key) in enumerate(offers[:room], 1):
            expected += chance
            drafting.add(key)
            rate = expected / self._step_time(rows, len(drafting), count)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        lengths = Counter(key for _, key in offers[:best_count])
        return {key: drafts[key].token_ids[:length] for key, length in lengths.items()}

    def _step_time(self, sequences: int, drafts: int, draft_tokens: int) -> float:
        linear_layers = max(1, (sequences + draft_tokens) / self.free_rows)
        return linear_layers + sequences * self.sequence_cost + drafts * self.draft_cost


_POLICIES = {
    # Fitted to granite-docling on AVX2, with 1,400 tokens in the context.
    "cpu": DraftPolicy(max_rows=32, free_rows=5, sequence_cost=0.2, draft_cost=0.3),
    # Not measured: a cautious guess, as tensor cores hide the arithmetic of 100 rows or more.
    "cuda": DraftPolicy(max_rows=128, free_rows=48, sequence_cost=0.01, draft_cost=0.03),
}


def policy_for(device_type: str, max_sampled_rows: int) -> DraftPolicy:
    policy = _POLICIES[device_type]
    return replace(policy, max_rows=min(policy.max_rows, max_sampled_rows))
