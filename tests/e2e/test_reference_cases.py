"""Every family against its publisher's outputs."""

import random
import sys

import pytest

from foveate import LLM
from tests.support.answers import check_alone, check_together
from tests.support.checkpoints.recipes import CARRIED, NAMES, SHARED, load_cases, needs_shared


def runs(way):
    # The recipes in tests/reference differ from the shared recipes only in their chat templates.
    repeated = [pytest.mark.slow] if SHARED.is_dir() else []
    for name in NAMES:
        yield pytest.param(CARRIED / name, way, id=f"{way}-{name}", marks=repeated)
        yield pytest.param(SHARED / name, way, id=f"{way}-shared-{name}", marks=needs_shared)


@pytest.mark.parametrize(("recipe", "way"), [*runs("prompt"), *runs("messages")])
def test_alone_together_in_small_steps_and_on_warm_caches(checkpoint_of, recipe, way):
    cases = load_cases(recipe)
    if way == "messages":
        cases = [case for case in cases if case.messages]

    def check(llm, group):
        if way == "prompt":
            return check_together(llm, group)
        outputs = []
        # `chat` takes one set of processor options per call.
        for options in {repr(c.prompt["mm_processor_kwargs"]): c for c in group}.values():
            kwargs = options.prompt["mm_processor_kwargs"]
            alike = [case for case in group if case.prompt["mm_processor_kwargs"] == kwargs]
            messages, params = [c.messages for c in alike], [c.params for c in alike]
            outputs += llm.chat(messages, params, use_tqdm=False, mm_processor_kwargs=kwargs)
            for case, output in zip(alike, outputs[-len(alike) :], strict=True):
                assert output.prompt == case.prompt["prompt"]
                case.check(output)
        return outputs

    folder = checkpoint_of(recipe)
    with LLM(folder, dtype="float32", enable_prefix_caching=False, mm_processor_cache_gb=0) as llm:
        for case in cases:
            check(llm, [case])
    with LLM(folder, dtype="float32", max_num_batched_tokens=61) as llm:
        check(llm, cases)
    with LLM(folder, dtype="float32", max_num_batched_tokens=8192, max_num_batched_tiles=32) as llm:
        check(llm, cases)
        warm = check(llm, random.Random(0).sample(cases, len(cases)))
    assert all(output.num_cached_tokens for output in warm)


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_kernels(checkpoint_of, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.cpu.ops", None)
    with LLM(checkpoint_of(name), device="cpu") as llm:
        check_alone(llm, load_cases(CARRIED / name)[:2])
