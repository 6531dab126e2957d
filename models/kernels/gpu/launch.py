"""What a launch has to know of the GPU, and the arithmetic of grids."""

from dataclasses import dataclass

import torch

_ELEMENTS_PER_PROGRAM = 4096


@dataclass(frozen=True, slots=True)
class GpuProperties:
    processors: int
    capability: int  # 80 for sm_80

    @classmethod
    def of(cls, device: torch.device) -> "GpuProperties":
        found = torch.cuda.get_device_properties(device)
        return cls(found.multi_processor_count, 10 * found.major + found.minor)

    def has_matrix_units(self, dtype: torch.dtype) -> bool:
        """Whether Triton's products use them. Without, only small tiles fit the registers."""
        return self.capability >= 80 and dtype != torch.float32


# Triton has these two, but at several microseconds a call.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rows_per_program(columns: int) -> int:
    """Narrow rows share a program. `columns` is a power of two."""
    return max(1, _ELEMENTS_PER_PROGRAM // columns)
