"""Times each token of transformers' `generate`."""

import time

from torch import Tensor


class TokenClock:
    """A logits processor. `times` are in seconds since it was made."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._began = time.perf_counter()

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        self.times.append(time.perf_counter() - self._began)
        return scores
