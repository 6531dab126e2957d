"""GPU properties and grid arithmetic for kernel launches."""

from dataclasses import dataclass

import torch

_ELEMENTS_PER_PROGRAM = 4096


@dataclass(frozen=True, slots=True)
class GpuProperties:
    processors: int  # streaming multiprocessors
    capability: int  # 80 for sm_80

    @classmethod
    def of(cls, device: torch.device) -> "GpuProperties":
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, 10 * properties.major + properties.minor)

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` uses tensor cores. Without them, only small tiles fit the registers."""
        return self.capability >= 80 and dtype != torch.float32


# Triton has these two functions, but they take several microseconds a call.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rows_per_program(columns: int) -> int:
    """Narrow rows share a program. `columns` is a power of two."""
    return max(1, _ELEMENTS_PER_PROGRAM // columns)
