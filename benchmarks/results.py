"""The runs of each engine on each workload, and the table that they make."""

from collections.abc import Iterator, Mapping

from benchmarks.limit import BYTES_PER_STEP, FLOP_PER_TILE, Limit
from benchmarks.worker import Run
from benchmarks.workloads import WORKLOADS

FOVEATE = "Foveate"
ORACLE = "transformers"
OURS = {FOVEATE: "foveate", f"{FOVEATE}, int8": "foveate-int8"}


class Results:
    def __init__(self, engines: list[str], workloads: list[str]) -> None:
        self.engines = engines
        self.workloads = workloads
        self._runs: dict[tuple[str, str], list[Run]] = {
            (engine, workload): [] for engine in engines for workload in workloads
        }

    def add(self, engine: str, workload: str, run: Run | None) -> None:
        self._runs[engine, workload] += [run] if run else []

    def seconds(self, engine: str, workload: str) -> list[float]:
        return [run.seconds for run in self._runs[engine, workload]]

    def table(self, limit: Limit, peaks: Mapping[str, int]) -> Iterator[str]:
        def row(title: str, cells: list[str], *rest: str) -> str:
            return f"| {' | '.join([title, *cells, *(rest or ('', ''))])} |"

        names = self.workloads
        yield row("Engine", [f"`{name}`" for name in names], "Same tokens", "Peak memory, GB")
        yield "|---" + "|--:" * (len(names) + 2) + "|"
        for engine in self.engines:
            peak = f"{peaks[engine] / 1e9:.2f}" if engine in peaks else ""
            spreads = [_spread(self.seconds(engine, name)) for name in names]
            yield row(engine, spreads, self._agreement(engine), peak)
        yield row("Roofline limit", [f"{limit.seconds(WORKLOADS[name]):.2f}" for name in names])
        peers = [engine for engine in self.engines if engine not in OURS]
        if ORACLE in peers:
            yield row(f"Speedup over {ORACLE}", [self._lead([ORACLE], name) for name in names])
        if set(peers) - {ORACLE}:
            yield row(
                "Speedup over the fastest other engine", [self._lead(peers, name) for name in names]
            )

    def rates(self, limit: Limit) -> Iterator[str]:
        tile_seconds = [
            run.tower_seconds / WORKLOADS[name].tiles
            for name in self.workloads
            for run in self._runs[FOVEATE, name]
            if run.tower_seconds
        ]
        if tile_seconds:
            least = FLOP_PER_TILE / limit.flop_rate
            yield f"The tower: {_shares(least, tile_seconds)} of the peak."
        if "decode" in self.workloads:
            least = WORKLOADS["decode"].new_tokens * BYTES_PER_STEP / limit.byte_rate
            yield f"`decode`: {_shares(least, self.seconds(FOVEATE, 'decode'))} of the bandwidth."

    def _lead(self, peers: list[str], workload: str) -> str:
        theirs = [seconds for peer in peers for seconds in self.seconds(peer, workload)]
        return f"{min(theirs) / min(self.seconds(FOVEATE, workload)):.2f}" if theirs else ""

    def _agreement(self, engine: str) -> str:
        """Counts the answers whose tokens all equal transformers'."""
        if engine == ORACLE or ORACLE not in self.engines:
            return ""
        pairs = [
            pair
            for name in self.workloads
            for own, theirs in zip(self._runs[engine, name], self._runs[ORACLE, name], strict=False)
            for pair in zip(own.answers, theirs.answers, strict=True)
        ]
        if any(-1 in own for own, _ in pairs):
            return "not given"
        return f"{sum(own == theirs for own, theirs in pairs)} of {len(pairs)}"


def _shares(least: float, seconds: list[float]) -> str:
    return f"{least / min(seconds):.0%} ({least / max(seconds):.0%})"


def _spread(seconds: list[float]) -> str:
    return f"{min(seconds):.2f} ({max(seconds):.2f})" if seconds else "other tiles"
