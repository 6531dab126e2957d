"""The CPU kernels' matrix products in each instruction set, beside torch's MKL and oneDNN.

The matrices are those of a layer of SmolVLM's tower. A product takes and gives float32, so its time
includes rounding the inputs. Weights are packed beforehand.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.models.kernels.quantized import quantize
from foveate.models.loading.quantization.modes import MODES
from foveate.workers.memory.machine import usable_cores

_SHAPES = ((2304, 768), (768, 768), (3072, 768), (768, 3072))  # outputs and inputs
_ARITHMETIC = ("float32", "bfloat16", "int8")
Product = Callable[[], object]


def _foveate(
    name: str, threads: int, x: Tensor, weight: Tensor, stack: ExitStack
) -> Iterator[Product]:
    wide = CpuKernels(threads, name)
    narrow = CpuKernels(threads, name, bfloat16=True)
    integers = quantize(weight, MODES["w8a8"]["tower"], wide.device)
    for kernels, matrix in ((wide, weight), (narrow, weight), (wide, integers)):
        stack.enter_context(kernels.reusing_memory())  # as a tower does
        yield partial(kernels.linear, x, kernels.pack(matrix))


def _onednn(x: Tensor, weight: Tensor, converts: bool) -> Iterator[Product]:
    """With `converts`, a product takes and gives float32. In int8, all inputs share one scale."""

    def product(narrow: Callable[[], Tensor], multiply: Callable[[Tensor], Tensor]) -> Product:
        if converts:
            return lambda: multiply(narrow()).float()
        return partial(multiply, narrow())

    def floats(packed: Tensor, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")

    for dtype in (torch.float32, torch.bfloat16):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), len(x))
        yield product(partial(x.to, dtype), partial(floats, packed))

    packed = torch.ops.onednn.qlinear_prepack((weight * 20).to(torch.int8), list(x.shape))
    scales = torch.ones(len(weight))
    zeros = torch.zeros(len(weight), dtype=torch.int64)

    def integers(inputs: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )

    yield product(lambda: x.mul(20).add_(128).to(torch.uint8), integers)


def _seconds(products: list[Product]) -> float:
    time.sleep(0.05)  # until the other library's threads stop spinning
    began = time.perf_counter()
    for product in products:
        product()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matmul", description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=instruction_sets(), default=instruction_sets())
    parser.add_argument("--rows", type=int, default=1024, help="a tile has 1,024")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    layers: dict[tuple[str, str], list[Product]] = defaultdict(list)
    stack = ExitStack()
    for outputs, inputs in _SHAPES:
        x = torch.randn(arguments.rows, inputs)
        weight = torch.randn(outputs, inputs).bfloat16()
        engines = {
            name: _foveate(name, arguments.threads, x, weight, stack) for name in arguments.sets
        }
        engines["oneDNN"] = _onednn(x, weight, converts=True)
        engines["oneDNN, without conversions"] = _onednn(x, weight, converts=False)
        engines["torch's default, MKL"] = [partial(torch.nn.functional.linear, x, weight.float())]
        for name, products in engines.items():
            for arithmetic, product in zip(_ARITHMETIC, products, strict=False):
                layers[name, arithmetic].append(product)
    with stack:
        rounds = [
            {key: _seconds(own) for key, own in layers.items()} for _ in range(arguments.runs)
        ]
    operations = 2 * arguments.rows * sum(outputs * inputs for outputs, inputs in _SHAPES)
    rates = {key: operations / min(times[key] for times in rounds) / 1e9 for key in layers}
    print(f"Billions of operations a second, the best of {arguments.runs} runs.\n")
    print(f"| Kernels | {' | '.join(_ARITHMETIC)} |\n|---|--:|--:|--:|")
    for name in engines:
        cells = (f"{rates[name, own]:,.0f}" if (name, own) in rates else "" for own in _ARITHMETIC)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
