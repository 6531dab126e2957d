"""The extension takes raw addresses, so every tensor's dtype and shape is checked here first."""

import torch
from torch import Tensor

# The numbers of the kernels in csrc/calls.h.
LINEAR, NORM, ROTARY, ATTENTION, RESAMPLE, PACKED_ROTARY, PACK, CONV, DELTA_RULE, GATE, LORA = (
    range(11)
)
# Those of `Activation` in csrc/ops.h.
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4}


def address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise _mismatch(tensor, shape, dtype)


def paged(
    pages: Tensor, shape: tuple[int, int, int, int], dtype: torch.dtype = torch.float32
) -> tuple[int, ...]:
    """The fields of `Paged` in csrc/ops.h."""
    block, head, token, element = pages.stride()
    if pages.shape == shape and pages.dtype is dtype and element == 1 and pages.is_cpu:
        return pages.data_ptr(), block, head, token, shape[3]
    raise _mismatch(pages, shape, dtype)


def _mismatch(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> ValueError:
    return ValueError(
        f"expected a contiguous {dtype} tensor of shape {tuple(shape)} on the CPU, got "
        f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
    )
