"""The runs of each engine on each workload, and the table that they make."""

from collections.abc import Iterator, Mapping
from itertools import product

from benchmarks.support.engines import MODES
from benchmarks.support.limit import BYTES_PER_STEP, FLOP_PER_TILE, Limit
from benchmarks.support.worker import Run
from benchmarks.support.workloads import WORKLOADS

FOVEATE = "Foveate"
ORACLE = "transformers"
# Each mode's label in the table.
LABELS = {mode: FOVEATE if mode == "float32" else f"{FOVEATE}, {mode}" for mode in MODES}
OURS = {label: f"foveate-{mode}" for mode, label in LABELS.items()}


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
        compared = [mode for mode in ("float32", "w8a8") if LABELS[mode] in self.engines]
        for mode in compared:
            least = (limit.seconds(WORKLOADS[name], mode == "w8a8") for name in names)
            yield row(f"Roofline limit, {mode}", [f"{seconds:.2f}" for seconds in least])
        peers = [engine for engine in self.engines if engine not in OURS]
        rivals = {ORACLE: [ORACLE]} if ORACLE in peers else {}
        if set(peers) - {ORACLE}:
            rivals["the fastest other engine"] = peers
        for mode, (title, theirs) in product(compared, rivals.items()):
            leads = [self._lead(LABELS[mode], theirs, name) for name in names]
            yield row(f"Speedup of {mode} over {title}", leads)

    def rates(self, limit: Limit) -> Iterator[str]:
        for mode in ("float32", "w8a8"):
            if (label := LABELS[mode]) in self.engines:
                yield from self._rates_of(label, mode == "w8a8", limit)

    def _rates_of(self, label: str, int8: bool, limit: Limit) -> Iterator[str]:
        tile_seconds = [
            run.tower_seconds / WORKLOADS[name].tiles
            for name in self.workloads
            for run in self._runs[label, name]
            if run.tower_seconds
        ]
        if tile_seconds:
            shares = _shares(FLOP_PER_TILE / limit.rate(int8), tile_seconds)
            yield f"{label}: a tile takes {min(tile_seconds):.2f} s, at {shares} of the peak."
        if "decode" in self.workloads:
            read = WORKLOADS["decode"].new_tokens * BYTES_PER_STEP / (2 if int8 else 1)
            shares = _shares(read / limit.byte_rate, self.seconds(label, "decode"))
            yield f"{label}: `decode` runs at {shares} of the bandwidth."

    def _lead(self, label: str, peers: list[str], workload: str) -> str:
        theirs = [seconds for peer in peers for seconds in self.seconds(peer, workload)]
        return f"{min(theirs) / min(self.seconds(label, workload)):.2f}" if theirs else ""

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
