"""The benchmark's table as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.support.limit import Limit
from benchmarks.support.results import OURS, Results
from benchmarks.support.workloads import WORKLOADS


def plot(results: Results, limit: Limit, path: Path) -> None:
    names = results.workloads
    engines = results.engines
    figure = Figure(
        figsize=(1.6 + 1.9 * len(names), 1.3 + 0.3 * len(engines)), layout="constrained"
    )
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for name, panel in zip(names, panels, strict=True):
        for place, engine in enumerate(engines):
            if seconds := results.seconds(engine, name):
                best = min(seconds)
                worst = max(seconds)
                colour = "#d9480f" if engine in OURS else "#adb5bd"
                panel.barh(place, best, color=colour, xerr=[[0], [worst - best]], ecolor="#495057")
                panel.text(worst, place, f" {best:.1f}", va="center", fontsize=8)
        panel.axvline(limit.seconds(WORKLOADS[name]), color="black", linestyle=":", linewidth=1)
        panel.set_title(name)
        panel.margins(x=0.22)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(engines)), engines)
    panels[0].invert_yaxis()
    caption = (
        "Seconds: the best run, with a line to the worst. Dotted: the limit for 16-bit weights."
    )
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path, dpi=130, metadata={"Software": None})
