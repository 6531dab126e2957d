"""The CPU's counterpart of a CUDA graph: records a step's C++ kernel calls, and replays them.

A replay skips the Python between the kernels, and the wait for the GIL after each. It is correct
only if that Python does nothing but call kernels and take views. The recording run checks this, so
a layer that does more is never replayed, and needs no flag.

As with a CUDA graph, state outside torch (a step counter, a NumPy array) is not observed. Pass
whatever changes between steps as an argument.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from foveate.models.kernels.cpu.memory import TensorPool
from foveate.models.kernels.datatypes import Replayer

logger = logging.getLogger(__name__)

# Functions and properties that do not touch a tensor's values. Any other prevents replay.
_METADATA = {"__len__", "device", "dim", "dtype", "is_contiguous", "ndim", "numel", "shape", "size"}
_VIEWS = {
    "__getitem__", "chunk", "contiguous", "expand", "flatten", "float", "permute", "reshape",
    "split", "squeeze", "to", "transpose", "unbind", "unflatten", "unsqueeze", "view",
}  # fmt: skip
_MISSES_TO_RECORD = 4  # a recording takes as long as several replays save
_MAX_SIGNATURES = 256

_Signature = tuple[tuple[torch.Size, torch.dtype] | int, ...]


@dataclass(slots=True)
class Recording:
    """Kernel calls, which hold raw addresses, and the memory behind those addresses."""

    args: list[Any]  # with copies of the input tensors, which each replay overwrites
    result: Tensor = field(init=False)
    calls: list[tuple[float, ...]] = field(default_factory=list)
    kept_alive: list[object] = field(default_factory=list)
    pool: TensorPool = field(default_factory=TensorPool)  # for the kernels' outputs
    _storages: set[weakref.ref[torch.UntypedStorage]] = field(default_factory=set)
    _refusal: str | None = None

    def refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def call_kernel(self, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Checks a C++ kernel's arguments, and runs it with both checking modes off."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for arg in (*args, *kwargs.values()):
                if not isinstance(arg, Tensor):
                    self.kept_alive.append(arg)
                elif not arg.is_contiguous():
                    self.refuse("passes a kernel a non-contiguous tensor, which torch must copy")
                elif not self.pool.owns(arg):
                    self._storages.add(weakref.ref(arg.untyped_storage()))
            return kernel(*args, **kwargs)

    def refusal(self) -> str | None:
        """Why a replay would be wrong, or None."""
        if any(storage() is None for storage in self._storages):
            self.refuse("passes a temporary or replaced tensor to a kernel")
        return self._refusal


@dataclass(eq=False)
class _FunctionCheck(TorchFunctionMode):
    """Sees torch's Python API, where `tolist`, `numpy` and `data_ptr` run no operator."""

    recording: Recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in _METADATA and name not in _VIEWS:
            self.recording.refuse(f"calls {name}")
        return func(*args, **(kwargs or {}))


@dataclass(eq=False)
class _OperatorCheck(TorchDispatchMode):
    """Sees every operator, also those called from C++, and a `reshape` or `to` that copies."""

    recording: Recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch's compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view or func is torch.ops.aten.lift_fresh.default:  # as in `from_numpy`
            self.recording.refuse(f"calls {func}")
        elif isinstance(result, Tensor) and _base_address(result) != _base_address(args[0]):
            self.recording.refuse(f"copies a tensor in {func}")
        return result


@dataclass(eq=False)
class CpuReplayer(Replayer):
    """Records the second of two calls in a row with the same signature, and replays later ones.

    A call on few rows is also recorded once its signature has come up often, and that recording is
    kept while other signatures run.

    After one refused recording it always calls `function`, so the check's cost is paid once.
    """

    recording_into: Callable[[Recording], AbstractContextManager[None]]
    run: Callable[[list[tuple[float, ...]]], None]
    kept_rows: int = 0  # of the first tensor argument
    enabled = True
    _signature: _Signature | None = None
    _recording: Recording | None = None  # of `_signature`
    _kept: dict[_Signature, Recording] = field(default_factory=dict)  # least recently used first
    _misses: Counter[_Signature] = field(default_factory=Counter)

    def __call__(self, *args: Any) -> Tensor:
        signature = tuple(
            (arg.shape, arg.dtype) if isinstance(arg, Tensor) else id(arg) for arg in args
        )
        is_worth_recording = signature == self._signature
        if not is_worth_recording:
            self._check_recording()
            self._switch_to(signature)
            is_worth_recording = self._misses[signature] >= _MISSES_TO_RECORD
        self._check_recording()
        if not (self.enabled and (self._recording or is_worth_recording)):
            return self.function(*args)
        if self._recording is None:
            self._recording = self._record(args)
        else:
            for recorded, arg in zip(self._recording.args, args, strict=True):
                if recorded is not arg:
                    recorded.copy_(arg)
            self.run(self._recording.calls)
        return self._recording.result

    def _check_recording(self) -> None:
        if self._recording and (reason := self._recording.refusal()):
            logger.info("These layers run without CPU replay: one of them %s.", reason)
            self.enabled = False
            self._recording = None
            self._kept.clear()

    def _switch_to(self, signature: _Signature) -> None:
        if self._signature and self._recording and self._is_kept(self._signature):
            self._kept[self._signature] = self._recording
            del self._misses[self._signature]
        self._signature = signature
        self._recording = self._kept.pop(signature, None)
        if len(self._kept) > self.kept_rows:  # one for each number of rows
            del self._kept[next(iter(self._kept))]
        if len(self._misses) > _MAX_SIGNATURES:
            self._misses.clear()
        if self._recording is None and self._is_kept(signature):
            self._misses[signature] += 1

    def _is_kept(self, signature: _Signature) -> bool:
        shape = next(entry[0] for entry in signature if isinstance(entry, tuple))
        return shape[0] <= self.kept_rows

    def _record(self, args: Iterable[Any]) -> Recording:
        recording = Recording([_copy(arg) if isinstance(arg, Tensor) else arg for arg in args])
        with self.recording_into(recording), _FunctionCheck(recording), _OperatorCheck(recording):
            recording.result = self.function(*recording.args)
        return recording


def _base_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
