"""An executor that does the host's work of a step, in front of a device that only takes time."""

import os
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch

from foveate.models.files import ModelFiles
from foveate.models.kernels.reference import Kernels
from foveate.models.parallel import TPGroup
from foveate.processors.tokenizer import Tokenizer
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.engine.builder import LoadedModel, NativeEngineBuilder
from foveate.workers.executor import Executor, Step, StepOutput
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import plan_memory
from foveate.workers.runner.block_tables import BlockTables
from foveate.workers.runner.step_inputs import sampled_tokens, token_inputs
from foveate.workers.sampling.metadata import SamplerOutput, SamplingMetadata
from foveate.workers.sampling.sampler import Sampler
from foveate.workers.transfers import upload_joined

STEP_VARIABLE = "SIMULATED_GPU_STEP_SECONDS"
LOG_VARIABLE = "SIMULATED_GPU_LOG"
_MEMORY = 80 * GIB
_CPU = torch.device("cpu")
# Torch calls beside those of the inputs and the sampler. Each gives up the GIL, as a launch does.
_DECODE_LAUNCHES = 12
_IMAGE_LAUNCHES = 100
_ANSWER = "A red sign stands by the road, under a clear sky. Two people walk past it. "


class SimulatedGPU(Executor):
    """Runs steps in order, each from the end of its launch. It logs them when it runs out of work.

    A line of the log has a step's start on the monotonic clock, its sampled rows, and the number of
    sequences that it starts.
    """

    def __init__(self, tables: BlockTables, tokenizer: Tokenizer) -> None:
        self._seconds = float(os.environ[STEP_VARIABLE])
        self._log = Path(os.environ[LOG_VARIABLE])
        self._tables = tables
        self._sampler = Sampler(Kernels(_CPU, torch.float32))
        self._text = deque(tokenizer.encode(_ANSWER, False))
        self._scratch = torch.zeros(2**14)
        self._free_at = 0.0
        self._launched: deque[tuple[float, int]] = deque()  # the end and the rows
        self._lines: list[str] = []

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        if step.encode:
            upload_joined({str(slot): pixels for slot, pixels in step.encode.items()}, _CPU)
        self._tables.update(step.block_updates)
        arrays = token_inputs(step.chunks, self._tables)
        arrays["sampled"] = sampled_tokens(step.chunks, step.sampled_chunks)
        self._tables.gather(upload_joined(arrays, _CPU)["seq_indices"], 1)
        for _ in range(_IMAGE_LAUNCHES if step.encode else _DECODE_LAUNCHES):
            self._scratch.add_(1)
        self._rows = len(step.sampled_chunks)
        start = max(self._free_at, time.monotonic())
        self._free_at = start + self._seconds
        started = sum(not update.first and not update.group for update in step.block_updates)
        self._lines.append(f"{start} {self._rows} {started}\n")
        if step.sampling is not None:
            self.sample(step.sampling)

    def sample(self, metadata: SamplingMetadata) -> None:
        self._sampler.sample(torch.zeros(self._rows, 8), metadata).wait()
        self._free_at = max(self._free_at, time.monotonic())
        self._launched.append((self._free_at, self._rows))

    def collect(self) -> StepOutput:
        end, rows = self._launched.popleft()
        time.sleep(max(0, end - time.monotonic()))
        if not self._launched:
            with self._log.open("a") as log:
                log.writelines(self._lines)
            self._lines = []
        self._text.rotate(-1)
        return StepOutput(SamplerOutput([self._text[0]] * rows))

    def close(self) -> None:
        pass


def load_simulated_gpu(
    options: EngineOptions, files: ModelFiles, *_: object
) -> tuple[Executor, LoadedModel]:
    """Takes the place of `load_runner`."""
    torch.set_num_threads(1)
    builder = NativeEngineBuilder(options, files)
    hardware = Hardware.gpu(_MEMORY)
    on_gpu = replace(options, device="auto")
    plan = plan_memory(builder.estimator, on_gpu, hardware, TPGroup())
    groups = builder.estimator.config.decoder.cache_layout.groups
    tables = BlockTables(_CPU, options.kv_block_size, plan.blocks, groups)
    executor = SimulatedGPU(tables, builder.processor.family.tokenizer)
    return executor, LoadedModel("cuda", hardware.default_dtype, "simulated", plan)
