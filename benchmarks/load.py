"""Loads any OpenAI endpoint with unique photographs, by size and concurrency."""

import argparse
import json
import sys
import time
import uuid

import numpy as np

from benchmarks.support.client import Client, Timing, data_url, question
from benchmarks.support.workloads import DESCRIBE, photograph

_COLUMNS = (
    *("Image", "Clients", "Prompt tokens", "First token, s", "A token, ms"),
    *("Requests/s", "Tokens/s", "Failed"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000/v1")
    parser.add_argument("--model", help="by default, the first that the endpoint lists")
    parser.add_argument("--sizes", nargs="+", type=_size, default=[(512, 512), (1920, 1080)])
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="requests for each client")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--extra", type=json.loads, default={}, help="JSON to add to each request")
    arguments = parser.parse_args()

    def bodies(size: tuple[int, int], count: int) -> list[dict[str, object]]:
        urls = (data_url(photograph(size, uuid.uuid4().hex), "JPEG") for _ in range(count))
        return [question(url, DESCRIBE, arguments.max_tokens, **arguments.extra) for url in urls]

    client = Client(arguments.url, arguments.model)
    if error := client.send(bodies(arguments.sizes[0], 1), 1)[0].error:
        sys.exit(f"The warm-up request failed. {error}")
    print(f"{client.model}. Times are the median (95th percentile).\n")
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    errors = []
    for size in arguments.sizes:
        for clients in arguments.concurrency:
            prepared = bodies(size, clients * arguments.rounds)
            began = time.perf_counter()
            timings = client.send(prepared, clients)
            cells = _summary(timings, time.perf_counter() - began)
            print(f"| {size[0]}x{size[1]} | {clients} | {' | '.join(cells)} |", flush=True)
            errors += [timing.error for timing in timings if timing.error]
    if errors:
        sys.exit(f"{len(errors)} requests failed. The first: {errors[0]}")


def _summary(timings: list[Timing], seconds: float) -> list[str]:
    good = [timing for timing in timings if not timing.error]
    gaps = [(t.last_token - t.first_token) / (t.tokens - 1) * 1000 for t in good if t.tokens > 1]
    return [
        str(max((timing.prompt_tokens for timing in good), default=0)),
        _spread([timing.first_token for timing in good], 2),
        _spread(gaps, 1),
        f"{len(good) / seconds:.2f}",
        f"{sum(timing.tokens for timing in good) / seconds:.1f}",
        str(len(timings) - len(good)),
    ]


def _spread(values: list[float], digits: int) -> str:
    if not values:
        return "-"
    median, high = np.percentile(values, (50, 95))
    return f"{median:.{digits}f} ({high:.{digits}f})"


def _size(text: str) -> tuple[int, int]:
    width, _, height = text.partition("x")
    return int(width), int(height)


if __name__ == "__main__":
    main()
