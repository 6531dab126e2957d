"""Measures `foveate batch` on a Ray cluster of four nodes, with a model that only sleeps."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.support.command_cost import Cost, command_cost
from benchmarks.support.workloads import photograph

_ROWS_PER_SECOND = 40  # of one replica
_SECONDS = 30


def main() -> None:
    from tests.support.checkpoints.idefics3 import save_tiny_checkpoint
    from tests.support.stand_in import stand_in_cluster

    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch_scaling", description=__doc__)
    parser.add_argument("part", choices=("replicas", "rows"))
    parser.add_argument("--counts", type=int, nargs="+")
    parser.add_argument("--batch-size", type=int)
    arguments = parser.parse_args()
    is_growth = arguments.part == "rows"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tiny_checkpoint(folder / "model")
        photograph((32, 32), "").save(folder / "a.jpg")
        with stand_in_cluster(folder, "inf" if is_growth else _ROWS_PER_SECOND) as cluster:
            size = arguments.batch_size or (256 if is_growth else 32)
            flags = ["--address", cluster.address, "--batch-size", size]
            if is_growth:
                _rows(folder, flags, arguments.counts or [10_000, 100_000, 1_000_000])
            else:
                _replicas(folder, flags, arguments.counts or [1, 2, 4, 8])


def _replicas(folder: Path, flags: list[object], counts: list[int]) -> None:
    """The rate is from the last replica's first answer to the first replica's last."""
    print("| Replicas | Rows/s | Of linear |\n|--:|--:|--:|")
    for count in counts:
        _run(folder, count * _ROWS_PER_SECOND * _SECONDS, [*flags, "--replicas", count])
        by_replica = defaultdict(list)
        for text in pq.read_table(folder / "out")["generated_text"].to_pylist():
            moment, pid = text.split()
            by_replica[pid].append(float(moment))
        start = max(map(min, by_replica.values()))
        end = min(map(max, by_replica.values()))
        rate = sum(start < one <= end for own in by_replica.values() for one in own) / (end - start)
        print(f"| {count} | {rate:.1f} | {rate / count / _ROWS_PER_SECOND:.1%} |", flush=True)


def _rows(folder: Path, flags: list[object], counts: list[int]) -> None:
    print("| Rows | Time | The command's CPU time | Its peak memory |\n|--:|--:|--:|--:|")
    for count in counts:
        cost = _run(folder, count, [*flags, "--replicas", 2])
        print(
            f"| {count:,} | {cost.seconds:.0f} s | {cost.cpu_seconds:.1f} s | "
            f"{cost.peak_bytes / 1e6:.0f} MB |",
            flush=True,
        )


def _run(folder: Path, rows: int, flags: list[object]) -> Cost:
    with (folder / "list.csv").open("w") as manifest:
        manifest.write("id,image\n")
        manifest.writelines(f"s3://bucket/photos/{n:018}.jpg,a.jpg\n" for n in range(rows))
    arguments = [folder / "list.csv", folder / "out", "--model", folder / "model", *flags]
    arguments += ["--prompt", "?", "--device", "cpu", "--overwrite"]
    command = [sys.executable, "-m", "foveate", "batch", *map(str, arguments)]
    cost = command_cost(command)
    if pq.read_table(folder / "out", columns=["error"])[0].null_count != rows:
        sys.exit("Some rows failed.")
    return cost


if __name__ == "__main__":
    main()
