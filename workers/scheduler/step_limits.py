"""A step's budget of tokens or encoder rows, which shrinks when memory runs out, and regrows."""

_STEPS_TO_REGROW = 256  # the cause may be temporary, such as another program on the GPU


class StepLimit:
    def __init__(self, planned: int) -> None:
        self._planned = planned
        self._good_steps = 0
        self.restore()

    def restore(self) -> None:
        self.value = self._planned
        self._ceiling = self._planned

    def halve(self, used: int, permanent: bool, least: int = 1) -> bool:
        """Called after a step of size `used` failed. Returns False if no step can be smaller.

        `permanent` is for failures that are too costly to repeat: those that restart the ranks.
        `least` is the size of that step's smallest part.
        """
        smaller = min(self.value, used) // 2
        if smaller < least:
            return False
        self.value = smaller
        self._good_steps = 0
        self._ceiling = smaller if permanent else self._ceiling
        return True

    def record_success(self) -> None:
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_REGROW == 0:
            self.value = min(2 * self.value, self._ceiling)
