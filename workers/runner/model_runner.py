"""Runs steps on one device. It owns the tensors, and the scheduler assigns blocks and slots."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.families.base import Model
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device
from foveate.models.parallel import TPGroup
from foveate.workers.executor import Chunk, EngineStopped, Executor, OutOfMemory, Step, StepOutput
from foveate.workers.runner.block_tables import BlockTables
from foveate.workers.runner.cuda_graphs import CudaGraphCapturer, Graphs, Inputs
from foveate.workers.runner.padding import Example, Padding, decode_sizes, token_sizes
from foveate.workers.runner.prompt_logprobs import score_prompts, target_inputs
from foveate.workers.runner.state_inputs import state_inputs
from foveate.workers.runner.step_inputs import (
    image_inputs,
    lora_inputs,
    sampled_tokens,
    token_inputs,
)
from foveate.workers.runner.tower_runner import TowerRunner
from foveate.workers.sampling.metadata import SamplerOutput, SamplingMetadata
from foveate.workers.sampling.sampler import PendingSamples, Sampler
from foveate.workers.transfers import Stopwatch, fill_placeholders, upload

logger = logging.getLogger(__name__)

# Only torch's caching allocator raises a typed error. The CPU's, cuBLAS and CUDA give a message.
_OOM_MESSAGES = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")


class _Forward(NamedTuple):
    """A step that has been launched and not yet sampled."""

    logits: Tensor | None
    rows: int
    tower_timer: Stopwatch | None
    prompt_scores: Sequence[PendingSamples]


class _Launched(NamedTuple):
    samples: PendingSamples | None  # None if no row is sampled, and on ranks other than 0
    tower_timer: Stopwatch | None
    prompt_scores: Sequence[PendingSamples]


class ModelRunner(Executor):
    def __init__(
        self, model: Model, kernels: Kernels, tp_group: TPGroup, blocks: int, block_size: int
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._tp_group = tp_group
        self._device = kernels.device
        layout = model.decoder.cache_layout
        self._padding = Padding(blocks=blocks, block_size=block_size, groups=layout.groups)
        spare_block = self._padding.spare_block
        self._state_slots = layout.state_slots(blocks * block_size)
        self._caches = model.decoder.allocate_cache(spare_block + 1, block_size, self._state_slots)
        self._tables = BlockTables(self._device, block_size, spare_block, layout.groups)
        self._sampler = Sampler(kernels)
        self.tower = TowerRunner(model, kernels, tp_group)
        self.graphs = Graphs("sequences", self._decode, kernels, tp_group)
        self.prefill_graphs = Graphs("tokens", self._prefill, kernels, tp_group)
        self._graph_length = 0  # that their block tables cover: any sequence, or any padding
        self._ran_out_of_memory = False
        self._forward: _Forward | None = None
        self._launched: deque[_Launched] = deque()
        self._last_token_ids: Tensor  # the latest step's samples on rank 0, and zeros on the others

    @torch.inference_mode()
    def capture_graphs(
        self,
        max_rows: int,
        max_model_len: int,
        capturer: CudaGraphCapturer | None = None,
        max_tokens: int = 0,
        max_tiles: int = 0,
    ) -> None:
        """Call before the first step, on every rank. The least of the ranks' limits counts."""
        with current_device(self._device):
            limits = [self._kernels.capturable, max_rows, self._padding.blocks]
            can_capture, max_rows, blocks, max_tokens, max_tiles = self._tp_group.minimum(
                [*limits, max_tokens, max_tiles], self._device
            )
            if not max_rows:
                return
            if not can_capture:
                logger.warning("Steps run without CUDA graphs, which need the GPU kernels.")
                return
            self._padding = replace(self._padding, max_rows=max_rows)
            self._graph_length = max(max_model_len, max_tokens)
            # The largest come first, since all share a pool. A failure may free the pool.
            shared = capturer or CudaGraphCapturer()
            sizes = token_sizes(max_tokens)
            if not self.prefill_graphs.capture(shared, sizes, self._prefill_examples):
                shared = capturer or CudaGraphCapturer()
            if not self.tower.capture_graphs(shared, max_tiles):
                shared = capturer or CudaGraphCapturer()
            self.graphs.capture(shared, decode_sizes(min(max_rows, blocks)), self._decode_examples)
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        self._forward = None  # left if the previous step failed before it was sampled
        if self._ran_out_of_memory:  # only now are the failed step's tensors freed
            self._ran_out_of_memory = False
            torch.cuda.empty_cache()
        if step.load_adapters:
            self._load_adapters(step)
        tower_timer = self._run_tower(step)
        with self._translate_errors():
            self._tables.update(step.block_updates)
            previous_token_ids = None
            if any(chunk.token_ids[-1] < 0 for chunk in step.chunks):
                previous_token_ids = self._tp_group.all_reduce(self._last_token_ids)
            prompt_scores: Sequence[PendingSamples] = ()
            if step.prompt_targets:
                logits, prompt_scores = self._run_and_score(step, previous_token_ids)
            else:
                logits = self._run_decoder(step, previous_token_ids)
        self._forward = _Forward(logits, len(step.sampled_chunks), tower_timer, prompt_scores)
        if step.sampling is not None:
            self.sample(step.sampling)

    @torch.inference_mode()
    def sample(self, metadata: SamplingMetadata) -> None:
        assert self._forward is not None
        logits, rows, tower_timer, prompt_scores = self._forward
        self._forward = None
        samples = None
        with self._translate_errors():
            if logits is None:
                self._last_token_ids = torch.zeros(rows, dtype=torch.int64, device=self._device)
            else:
                samples = self._sampler.sample(logits, metadata)
                self._last_token_ids = samples.token_ids
        self._launched.append(_Launched(samples, tower_timer, prompt_scores))

    def collect(self) -> StepOutput:
        samples, tower_timer, prompt_scores = self._launched.popleft()
        with self._translate_errors():
            return StepOutput(
                samples.wait() if samples else SamplerOutput(),
                tower_timer.seconds() if tower_timer else 0.0,
                [row for part in prompt_scores for row in part.wait().logprobs.values()],
            )

    def close(self) -> None:
        self._launched.clear()
        self._forward = None
        del self.graphs, self.prefill_graphs, self.tower
        del self._model, self._caches, self._tables, self._sampler
        torch.cuda.empty_cache()  # does nothing if CUDA was never used

    @contextmanager
    def _translate_errors(self, in_tower: bool = False) -> Iterator[None]:
        """Raises `OutOfMemory` for a step that is too large, `EngineStopped` for a broken GPU."""
        try:
            with current_device(self._device), self._kernels.reusing_memory():
                yield
        except Exception as error:
            if self._device.type == "cuda":
                try:
                    torch.cuda.current_stream(self._device).synchronize()
                except RuntimeError:  # after a fault in a kernel, every call on this GPU fails
                    raise EngineStopped(f"Its GPU failed with {error}") from error
            is_oom = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if is_oom or any(text in str(error) for text in _OOM_MESSAGES):
                self._ran_out_of_memory = True
                raise OutOfMemory(str(error).partition("\n")[0], in_tower) from error
            raise

    def _load_adapters(self, step: Step) -> None:
        lora = self._model.decoder.lora
        assert lora is not None
        with self._translate_errors():
            for slot, adapter in step.load_adapters.items():
                lora.load(slot, adapter)
                self.tower.embed_separators(slot)

    def _run_tower(self, step: Step) -> Stopwatch | None:
        for slot in step.evict:
            self.tower.rows.pop(slot, None)
        if not (step.encode or step.item_rows):
            return None
        with self._translate_errors(in_tower=True):
            stopwatch = Stopwatch(self._device)
            self.tower.encode(step)
            stopwatch.stop()
        return stopwatch

    def _run_decoder(self, step: Step, previous_token_ids: Tensor | None) -> Tensor | None:
        """Returns the logits of the sampled chunks, if there are any and this is rank 0."""
        decoder = self._model.decoder
        decode = self._padding.for_decode(step.chunks, self.graphs.sizes)
        padded = decode or self._padding.for_prefill(step.chunks, self.prefill_graphs.sizes)
        chunks = padded.chunks if padded else step.chunks
        inputs, encoded = self._decoder_inputs(chunks, step.chunks, step.sampled_chunks)
        inputs["token_ids"] = fill_placeholders(inputs["token_ids"], previous_token_ids)
        rows = len(step.sampled_chunks)
        if decode:
            logits = self.graphs.replay(decode.size, inputs)
            return logits[:rows] if logits is not None and rows else None
        if padded:
            hidden = self.prefill_graphs.replay(padded.size, self._embedded(inputs, encoded))
            assert hidden is not None
            hidden = hidden[:rows]  # so that the head and its collective get no padding
        else:
            x, deepstack = self._embed(inputs, encoded)
            output_rows = None if rows == len(x) else inputs["sampled"]
            hidden = decoder(x, inputs, self._caches, output_rows, deepstack)
        return decoder.logits(hidden) if rows else None

    def _run_and_score(
        self, step: Step, previous_token_ids: Tensor | None
    ) -> tuple[Tensor | None, list[PendingSamples]]:
        """As `_run_decoder`, with prompt logprobs. No graph has all the rows that those need."""
        decoder = self._model.decoder
        inputs, encoded = self._decoder_inputs(step.chunks, step.chunks, step.sampled_chunks)
        inputs["token_ids"] = fill_placeholders(inputs["token_ids"], previous_token_ids)
        targets = upload(target_inputs(step), self._device)
        x, deepstack = self._embed(inputs, encoded)
        rows = torch.cat([targets["rows"], inputs["sampled"]])
        hidden = decoder(x, inputs, self._caches, rows, deepstack)
        hidden, scores = score_prompts(decoder, step, hidden, targets["token_ids"])
        return decoder.logits(hidden) if step.sampled_chunks else None, scores

    def _decoder_inputs(
        self, padded: list[Chunk], chunks: list[Chunk], sampled_chunks: list[int], length: int = 0
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The named inputs of a step or of a graph's example, and the encoder rows that it reads.

        The block tables cover `length` tokens, or else the longest sequence.
        """
        arrays = token_inputs(padded, self._tables)
        if self._state_slots:
            arrays |= state_inputs(padded, arrays["starts"])
        arrays["sampled"] = sampled_tokens(chunks, sampled_chunks)
        encoded, image_arrays = image_inputs(chunks, arrays["starts"], self.tower.rows)
        if lora := self._model.decoder.lora:
            arrays |= lora_inputs(padded, arrays)
        inputs = upload(arrays | image_arrays, self._device)
        if lora:
            lora.set_slots(inputs.pop("lora_slots"), inputs.pop("sampled_lora_slots"))
        length = length or int(arrays["lengths"].max())
        inputs |= self._tables.gather(inputs.pop("seq_indices"), length)
        return inputs, encoded

    def _embed(
        self, inputs: dict[str, Tensor], encoded: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The embeddings and the DeepStack features. Takes the images' indices out of `inputs`."""
        decoder = self._model.decoder
        x = decoder.embed(inputs["token_ids"])
        if not encoded:
            return x, []
        rows = torch.cat(list(encoded)).index_select(0, inputs.pop("image_rows"))
        return x, decoder.merge_image_rows(x, inputs.pop("image_tokens"), rows)

    def _embedded(self, inputs: dict[str, Tensor], encoded: Sequence[Tensor]) -> Inputs:
        """The inputs of `_prefill`, which have the same names with images and without."""
        x, deepstack = self._embed(inputs, encoded)
        features = deepstack or [x[:0]] * self._model.decoder.config.deepstack_layers
        return inputs | {"embeddings": x} | {f"deepstack.{n}": f for n, f in enumerate(features)}

    def _decode(self, inputs: Inputs) -> Tensor | None:
        """A decode graph: from token ids to logits, with every collective."""
        decoder = self._model.decoder
        hidden = decoder(decoder.embed(inputs["token_ids"]), inputs, self._caches)
        return decoder.logits(hidden.index_select(0, inputs["sampled"]))

    def _prefill(self, inputs: Inputs) -> Tensor:
        """A graph for any other step: all layers, attention included."""
        decoder = self._model.decoder
        deepstack = [inputs[f"deepstack.{n}"] for n in range(decoder.config.deepstack_layers)]
        return decoder(inputs["embeddings"], inputs, self._caches, inputs["sampled"], deepstack)

    def _decode_examples(self, size: int) -> Iterator[Inputs]:
        return map(self._example_inputs, self._padding.decode_examples(size))

    def _prefill_examples(self, size: int) -> Iterator[Inputs]:
        for example in self._padding.prefill_examples(size):
            inputs = self._embedded(self._example_inputs(example), [])
            # Any values serve as DeepStack features, which are empty without images.
            yield {n: v if len(v) else inputs["embeddings"] for n, v in inputs.items()}

    def _example_inputs(self, example: Example) -> dict[str, Tensor]:
        chunks, sampled_chunks, block_updates = example
        self._tables.update(block_updates)
        inputs, _ = self._decoder_inputs(chunks, chunks, sampled_chunks, self._graph_length)
        return inputs
