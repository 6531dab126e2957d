"""A step's token or tile budget, which shrinks after running out of memory and grows back."""

_STEPS_TO_REGROW = 256  # the cause may be temporary, such as another program on the GPU


class StepLimit:
    def __init__(self, planned: int) -> None:
        self._planned = planned
        self._good_steps = 0
        self.restore()

    def restore(self) -> None:
        self.value = self._planned
        self._ceiling = self._planned

    def halve(self, used: int, permanent: bool) -> bool:
        """Called after a step of size `used` failed. Returns False if no step can be smaller.

        `permanent` is for failures that are too costly to repeat: those that restart the ranks.
        """
        smaller = min(self.value, used) // 2
        if smaller:
            self.value = smaller
            self._good_steps = 0
            self._ceiling = smaller if permanent else self._ceiling
        return bool(smaller)

    def record_success(self) -> None:
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_REGROW == 0:
            self.value = min(2 * self.value, self._ceiling)
