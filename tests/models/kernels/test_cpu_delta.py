"""The gated delta-net's C++ kernels against their references, and those against transformers."""

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from foveate.models.kernels import delta
from foveate.models.kernels.cases.delta import delta_cases
from foveate.models.kernels.cases.inputs import DeltaSizes, Sizes
from foveate.models.kernels.cases.suite import error_of
from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.models.kernels.delta import Decay, RecurrentCache, StateBatch
from foveate.models.kernels.delta_slots import NO_SLOT, PREVIOUS_TOKEN


def one_run(tokens, read, write):
    reads = [read] + [PREVIOUS_TOKEN] * (tokens - 1)
    writes = [NO_SLOT] * (tokens - 1) + [write]
    return StateBatch(*map(torch.tensor, (reads, writes, [0, tokens])))


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(
    "sizes", [(6, 2, 12, 83, 4), (1, 1, 3, 5, 1), (2, 2, 128, 128, 2)], ids=str
)
def test_the_cases(instruction_set, sizes):
    sizes = Sizes(hidden=101, heads=1, kv_heads=1, head_size=2, delta=DeltaSizes(*sizes))
    kernels = CpuKernels(2, instruction_set)
    errors = {case.kernel: error_of(case, kernels, sizes) for case in delta_cases(sizes)}
    assert errors.keys() == {"causal_conv", "delta_rule", "gate"}
    assert max(errors.values()) < 1e-5


def test_the_reference_is_transformers_chunked_rule():
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 70, 2, 6), torch.randn(1, 70, 2, 6), torch.randn(1, 70, 4, 5)
    b, a = torch.randn(2, 1, 70, 4)
    decay = Decay(torch.tensor([0.01, 0.1, 1, 16]), torch.randn(4))
    cache = RecurrentCache(torch.empty(0), torch.randn(2, 4, 6, 5))
    expected, state = modeling_qwen3_5.torch_chunk_gated_delta_rule(
        query,
        key,
        value,
        g=-decay.rate * torch.nn.functional.softplus(a + decay.bias),
        beta=b.sigmoid(),
        initial_state=cache.memory[:1].clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    qkv = torch.cat([part[0].flatten(1) for part in (query, key, value)], dim=1)
    out = delta.delta_rule(qkv, torch.cat([b[0], a[0]], dim=1), decay, cache, one_run(70, 0, 1))
    torch.testing.assert_close(out, expected[0].flatten(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(cache.memory[1:], state, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("read", "write"), [(2, 0), (0, 2), (-3, 0), (0, -2), (PREVIOUS_TOKEN, 0)])
def test_a_bad_slot_is_refused_before_any_memory_is_touched(read, write):
    kernels = CpuKernels(1)
    cache = RecurrentCache(torch.zeros(2, 1, 6), torch.zeros(2, 1, 2, 2))
    batch = one_run(3, read, write)
    x = torch.ones(3, 6)
    with pytest.raises(ValueError, match=r"slot lies outside|must start a run"):
        kernels.causal_conv(x, torch.ones(2, 6), "silu", cache, batch)
    with pytest.raises(ValueError, match=r"slot lies outside|must start a run"):
        kernels.delta_rule(x, torch.ones(3, 2), Decay(torch.ones(1), torch.ones(1)), cache, batch)
