"""How large a step may be. That is what was planned, unless memory has lately run out."""

_STEPS_TO_REGROW = 256  # the cause may pass, such as another program on the GPU


class Limit:
    def __init__(self, planned: int) -> None:
        self.value = self._ceiling = self._planned = planned
        self._good_steps = 0

    def halve(self, used: int, for_good: bool) -> bool:
        """After a step that used so much and failed. False if no step can be smaller.

        It is `for_good` where another failure would cost too much: a rebuild of the ranks.
        """
        smaller = min(self.value, used) // 2
        if smaller:
            self.value, self._good_steps = smaller, 0
            self._ceiling = smaller if for_good else self._ceiling
        return bool(smaller)

    def note_success(self) -> None:
        self._good_steps += 1
        if self._good_steps >= _STEPS_TO_REGROW:
            self.value, self._good_steps = min(2 * self.value, self._ceiling), 0

    def restore(self) -> None:
        self.value = self._ceiling = self._planned
