"""Asynchronous copies between the host and a device, and timing on the device.

Each copy has its own pinned buffer. torch's allocator reuses such a buffer only after the copy has
run, so a later step cannot overwrite what an earlier one has not sent yet.
"""

import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer with less alignment
_TYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(np.int64): torch.int64,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.float32): torch.float32,
    np.dtype(np.uint8): torch.uint8,
}


def upload(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    if device.type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    return upload_joined(arrays, device)


def upload_joined(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    """Sends all arrays in one copy."""
    starts = [0, *accumulate(a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays.values())]
    host = _host_buffer((starts.pop(),), torch.uint8, device)
    buffer = host.numpy()
    staged = [
        np.ndarray(array.shape, array.dtype, buffer, start)
        for array, start in zip(arrays.values(), starts, strict=True)
    ]
    for array, target in zip(arrays.values(), staged, strict=True):
        target[...] = array
    sent = host.to(device, non_blocking=True)
    # One view for each array, since every torch call takes microseconds and gives up the GIL.
    typed = {dtype: sent.view(_TYPES[dtype]) for dtype in {array.dtype for array in staged}}
    return {
        name: typed[array.dtype].as_strided(
            array.shape, [step // array.itemsize for step in array.strides], start // array.itemsize
        )
        for name, array, start in zip(arrays, staged, starts, strict=True)
    }


def grown(tensor: Tensor, shape: Sequence[int], fill: int = 0) -> Tensor:
    """The tensor if it has at least this shape, and otherwise a copy with room to spare."""
    sizes = [
        old if new <= old else max(new, 2 * old)
        for old, new in zip(tensor.shape, shape, strict=True)
    ]
    if sizes == list(tensor.shape):
        return tensor
    larger = tensor.new_full(sizes, fill)
    larger[tuple(map(slice, tensor.shape))].copy_(tensor)
    return larger


def fill_placeholders(token_ids: Tensor, previous_token_ids: Tensor | None) -> Tensor:
    """Replaces each id -1 - n by the token that the previous step sampled in row n."""
    if previous_token_ids is None:
        return token_ids
    rows = token_ids.bitwise_not().clamp_(min=0)  # -1 - id
    return token_ids.where(token_ids >= 0, previous_token_ids.index_select(0, rows))


class DeviceToHostCopy:
    """A copy to the host, started at once. `wait` does not wait for work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)  # from a GPU, torch pins the result
        self._arrived = _record_event(tensor.device) if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()


class Stopwatch:
    """Times the device's work from its construction to `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._began = self._now()

    def stop(self) -> None:
        self._ended = self._now()

    def seconds(self) -> float:
        if isinstance(self._ended, float):
            return float(self._ended - self._began)
        self._ended.synchronize()
        return float(self._began.elapsed_time(self._ended) / 1000)

    def _now(self) -> Any:
        is_gpu = self._device.type == "cuda"
        return _record_event(self._device, timed=True) if is_gpu else time.perf_counter()


def _host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _record_event(device: torch.device, timed: bool = False) -> Any:
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=timed))
