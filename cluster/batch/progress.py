"""What a job reports while it runs."""


class Progress:
    """Shows nothing. The methods are called from several threads."""

    def phase(self, text: str) -> None:
        """The job has begun another step on the way to its answers."""

    def start(self, finished: int, total: int) -> None:
        """A replica is ready. `finished` rows were answered before."""

    def advance(self, rows: int) -> None:
        """More rows have been answered, or with 0 only time has passed."""

    def answer(self, row_id: str, text: str) -> None:
        """One of the first answers."""
