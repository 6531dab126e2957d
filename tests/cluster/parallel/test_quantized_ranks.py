"""Quantized checkpoints on two ranks, against transformers with the unpacked weights."""

import pytest

from foveate import LLM
from tests.support.answers import check_together
from tests.support.checkpoints.quantized import QuantizedCheckpoints, pack_smolvlm

NAMES = (
    *("awq-experts", "gptq-act-order", "gptq-8-asymmetric", "w4a16", "w8a8", "ct-fp8"),
    "fp8-stacked-experts",
)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_two_ranks(nodes, tmp_path, name):
    built = QuantizedCheckpoints(tmp_path).built(name)
    with nodes.job(), LLM(built.folder, dtype="float32", tensor_parallel_size=2) as llm:
        check_together(llm, built.expected)


@pytest.mark.slow
def test_real_smolvlm(nodes, smolvlm, tmp_path):
    packed, expected = pack_smolvlm(smolvlm, tmp_path)
    with nodes.job(), LLM(packed, dtype="float32", tensor_parallel_size=2) as llm:
        check_together(llm, [expected])
