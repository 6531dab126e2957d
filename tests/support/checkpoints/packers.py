"""Each quantized format's own library, as a function that packs a matrix and unpacks it again."""

import functools
import importlib
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

PACKERS = Path(__file__).parents[3] / ".tools/packers"


class Packed(NamedTuple):
    tensors: dict  # by their names within the module
    unpacked: torch.Tensor


@functools.cache
def _library_module(name):
    """Imports one module without its packages' `__init__`, which need an older transformers."""
    root, *folders, _ = name.split(".")
    if not (PACKERS / root).is_dir():
        pytest.skip(f"needs {root} in {PACKERS}, where .ci/install puts it")
    for depth in range(len(folders) + 1):
        package = types.ModuleType(".".join([root, *folders[:depth]]))
        package.__path__ = [str(PACKERS.joinpath(root, *folders[:depth]))]
        sys.modules[package.__name__] = package
    sys.modules[f"{root}.modules.triton.gemm"] = None
    try:
        return importlib.import_module(name)
    finally:  # or peft would take the library for installed
        for key in [key for key in sys.modules if key.partition(".")[0] == root]:
            del sys.modules[key]


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def _shuffled_groups(inputs, size):
    """The same for layers with the same input, as in a real calibration."""
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) // size


def _scales_and_zeros(weight, groups, bits, symmetric):
    """[outputs, groups] each, from AutoGPTQ. The scales are exact in float16."""
    quantizer = _library_module("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=symmetric)
    scales = []
    zeros = []
    for group in range(int(groups.max()) + 1):
        quantizer.find_params(weight[:, groups == group], weight=True)
        scales.append(quantizer.scale.half().float())
        zeros.append(quantizer.zero.clamp(min=1))  # its packer corrupts a zero point of 0
    scales = torch.cat(scales, 1)
    zeros = torch.cat(zeros, 1)
    steps = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return (steps - zeros[:, groups]) * scales[:, groups], scales, zeros


@dataclass(frozen=True)
class Awq:
    group_size: int = 32

    def config(self, unquantized):
        settings = {"bits": 4, "group_size": self.group_size, "version": "gemm", "zero_point": True}
        return {"quant_method": "awq", "modules_to_not_convert": unquantized, **settings}

    def __call__(self, weight):
        library = _library_module("awq.modules.linear.gemm")
        size = self.group_size
        groups = torch.arange(weight.shape[1]) // size
        rounded, scales, zeros = _scales_and_zeros(weight, groups, 4, False)
        layer = library.WQLinear_GEMM.from_linear(
            _linear(rounded), 4, size, False, scales.T, zeros.T
        )
        unpacked = library.dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, size
        )
        return Packed(layer.state_dict(), unpacked.T)


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    def config(self, unquantized):
        """It has no list of unquantized modules."""
        return {"quant_method": "gptq", "damp_percent": 0.1, "true_sequential": True, **vars(self)}

    def __call__(self, weight):
        library = _library_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        outputs, inputs = weight.shape
        size = inputs if self.group_size == -1 else self.group_size
        groups = _shuffled_groups(inputs, size) if self.desc_act else torch.arange(inputs) // size
        rounded, scales, zeros = _scales_and_zeros(weight, groups, self.bits, self.sym)
        layer = library.QuantLinear(self.bits, self.group_size, inputs, outputs, bias=True)
        layer.pack(_linear(rounded), scales, zeros.clone(), groups.int())
        unpacked = layer(torch.eye(inputs)).T
        if self.checkpoint_format == "gptq_v2":  # the same, without the subtraction of one
            layer.pack(_linear(rounded - scales[:, groups]), scales, zeros + 1, groups.int())
        layer.scales = layer.scales.half()
        return Packed(layer.state_dict(), unpacked)


class CompressedTensors:
    def __init__(self, stored_as, shuffled=False, **weights):
        """`shuffled` gives activation order, which the library no longer writes itself."""
        self.stored_as = stored_as
        self.shuffled = shuffled
        self.weights = weights

    def _scheme(self):
        from compressed_tensors.quantization import QuantizationScheme

        return QuantizationScheme(targets=["Linear"], weights=self.weights)

    def config(self, unquantized):
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(
            config_groups={"group_0": self._scheme()},
            format=self.stored_as,
            quantization_status="compressed",
            ignore=[f"re:.*{name}($|\\.)" for name in unquantized],
        ).model_dump(mode="json")
        if self.shuffled:
            config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return config

    def __call__(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.pack_quantized import helpers
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = self._scheme()
        args = scheme.weights
        outputs, inputs = weight.shape
        rows, columns = args.block_structure or (1, args.group_size or inputs)
        rows = outputs if args.strategy == "tensor" else rows
        groups = _shuffled_groups(inputs, columns)
        order = groups.argsort(stable=True) if self.shuffled else torch.arange(inputs)
        weight = weight[:, order]
        padded = torch.nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
        blocks = padded.view(-1, rows, padded.shape[1] // columns, columns)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        scales = scales.bfloat16().float()
        if args.strategy == "tensor":
            scales = scales.reshape(1)
            zeros = zeros.reshape(1)
        compressor = BaseCompressor.get_value_from_registry(self.stored_as)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        tensors = compressor.compress(state, scheme)
        unpacked = compressor.decompress(tensors, scheme)["weight"][:, order.argsort()]
        tensors["weight_scale"] = scales.bfloat16()
        if self.shuffled:
            values = helpers.unpack_from_int32(
                tensors["weight_packed"], args.num_bits, weight.shape
            )
            packed = helpers.pack_to_int32(values[:, order.argsort()], args.num_bits)
            tensors |= {"weight_packed": packed, "weight_g_idx": groups.int()}
        return Packed(tensors, unpacked)


@dataclass(frozen=True)
class Fp8:
    """transformers' own. `by` is "block", "channel" or "tensor"."""

    by: str

    def config(self, unquantized):
        block = {"weight_block_size": [32, 32], "fmt": "e4m3"} if self.by == "block" else {}
        scheme = "static" if self.by == "tensor" else "dynamic"
        settings = {"activation_scheme": scheme, "ignored_layers": unquantized}
        return {"quant_method": "fp8", **settings, **block}

    def __call__(self, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        block = {"block": (32, 32), "channel": (1, weight.shape[-1]), "tensor": None}[self.by]
        config = types.SimpleNamespace(weight_block_size=block, scale_fmt="float")
        quantizer = types.SimpleNamespace(quantization_config=config)
        values, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
        tensors = {"weight": values, "weight_scale_inv": scales}
        (unpacked,) = Fp8Dequantize(quantizer).convert(tensors).values()
        if self.by == "tensor":  # as AutoFP8 names and shapes them
            scale = scales.reshape(weight.shape[:-2])
            tensors = {"weight": values, "weight_scale": scale, "input_scale": scale + 1}
        return Packed(tensors, unpacked)
