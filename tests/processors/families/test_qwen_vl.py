"""Qwen-VL's token counts and pixels at the published settings, against transformers."""

import random
from dataclasses import replace

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from foveate import LLM, RequestError
from foveate.models.families.loader import read_model_config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.families.base import load_family_processor
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.hardware import Hardware
from foveate.workers.plan_report import PlanReport
from tests.support.answers import greedy
from tests.support.idefics3 import Case
from tests.support.pictures import picture
from tests.support.qwen_sizes import save_published_configs

OPTIONS = [
    {},
    {"min_pixels": 200704, "max_pixels": 1003520},
    {"max_pixels": 30000},
    {"size": {"shortest_edge": 4096, "longest_edge": 65536}},
]


@pytest.fixture(scope="module", params=["Qwen2.5-VL-3B", "Qwen3-VL-2B"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    save_published_configs(request.param, folder)
    return folder


@pytest.fixture(scope="module")
def family(folder):
    checkpoint = Checkpoint(folder)
    return load_family_processor(checkpoint, read_model_config(checkpoint))


def sizes(count, longest):
    """Half are on a tie of the rounding, for cells of 28 and of 32 pixels."""
    rng = random.Random(0)
    while count:
        size = [round(longest ** rng.random()) for _ in range(2)]
        if count % 2:
            size[0] = rng.choice([14, 16]) * (size[0] // 32 * 2 + 1)
        if max(size) <= 200 * min(size):
            count -= 1
            yield tuple(size)


def settings_of(folder, options):
    """transformers' processor. Its constructor lets a stored min_pixels override a given size."""
    oracle = Qwen2VLImageProcessorPil.from_pretrained(folder)
    size = {
        "shortest_edge": options.get("min_pixels", oracle.size.shortest_edge),
        "longest_edge": options.get("max_pixels", oracle.size.longest_edge),
    }
    return oracle, {"size": options.get("size", size)}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_token_counts(folder, family, options):
    oracle, settings = settings_of(folder, options)
    for width, height in sizes(400, 9000):
        plan = next(family.candidate_plans((width, height), 1, options))
        patches = oracle.get_number_of_image_patches(height, width, settings)
        assert len(plan.layout) == patches // 4, (width, height)


def test_pixels(folder, family):
    for number, size in enumerate(sizes(200, 400)):
        options = OPTIONS[0 if number % 5 else 2 + number % 2]
        oracle, settings = settings_of(folder, options)
        image = picture(*size)
        expected = oracle(image, do_rescale=False, do_normalize=False, **settings)["pixel_values"]
        (pixels,) = family.make_items(image, next(family.candidate_plans(size, 1, options)))
        patches, _, _ = oracle.patchify(pixels.transpose(2, 0, 1), oracle.patch_size, 2, 2)
        assert np.array_equal(patches, expected), size


def test_coarser_plans_shrink_to_min_pixels_and_low_detail_is_256_tokens(family):
    counts = [len(plan.layout) for plan in family.candidate_plans((4000, 3000), 1, {})]
    least = family._config.min_pixels // family._config.cell_size**2
    assert counts == sorted(set(counts), reverse=True) and least <= counts[-1] <= 1.5 * least
    assert 200 < len(family.low_detail_plan((4000, 3000), 1, {}).layout) <= 256


@pytest.mark.parametrize("size", [(60000, 1), (40, 60000), (60000, 20)])
def test_an_image_too_thin_for_the_publisher_stays_within_max_pixels(family, size):
    options = {"min_pixels": 4096, "max_pixels": 50000}
    (tokens,) = next(family.candidate_plans(size, 1, options)).item_rows
    assert 1 <= tokens <= 50000 // family._config.cell_size**2


@pytest.mark.parametrize(
    "options", [{"size": 5}, {"size": {"width": 5}}, {"max_pixels": 0}, {"min_pixels": 2**40}]
)
def test_bad_limits_are_named(family, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        next(family.candidate_plans((9, 9), 1, options))


def test_the_plan_limits_an_image_to_what_memory_can_encode(folder):
    def report(gib, detail):
        options = EngineOptions.parse({"model": folder, "detail": detail})
        return PlanReport(options, Hardware.gpu(gib * GIB), (4096, 3072))

    large = report(80, "auto")
    assert large.plan.max_item_rows == 16384 and not large.image.detail_reduced
    gib = large.plan.weight_bytes // GIB + 3
    small = report(gib, "auto")
    assert small.plan.fits and small.plan.total_bytes <= small.plan.budget_bytes
    limit = small.plan.max_item_rows or small.plan.max_model_len
    assert small.image.detail_reduced and small.image.tokens <= limit < 12288
    assert not report(gib, "high").image.fits


def test_an_image_beyond_that_limit_is_reduced_or_fails_alone(built):
    with LLM(built("qwen2_vl").folder, dtype="float32") as llm:
        processor = llm._engine.processor
        processor.settings = replace(processor.settings, max_item_rows=20)
        chats = [Case("What is it?", [picture(90, 50)]).messages for _ in range(2)]
        chats[0][0]["content"][0]["detail"] = "high"
        refused, reduced = llm.chat(chats, greedy(1))
    assert "encodes at most 20" in refused.error and "max_pixels" in refused.error
    assert reduced.detail_reduced and 10 < reduced.num_image_tokens <= 20
