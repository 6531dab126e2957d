"""Qwen-VL's token counts and pixels at the published settings, against transformers."""

import random
from dataclasses import replace

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from foveate import LLM, RequestError
from foveate.cluster.batch import dry_run
from foveate.cluster.data.fetching import with_fetched_images
from foveate.deploy.protocol.messages import Message
from foveate.models.families.loader import read_model_config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.families.base import load_family_processor
from foveate.processors.media.sources import ImageLimits
from foveate.processors.prompts import Chat
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.engine.builder import EngineBuilder
from foveate.workers.memory.hardware import Hardware
from foveate.workers.plan_report import PlanReport
from tests.foveate.cli.test_plan import figures, run
from tests.support.answers import greedy
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.qwen_sizes import save_published_configs
from tests.support.jobs import spec_of, write_manifest
from tests.support.pictures import encoded, picture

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


def test_the_plan_states_that_limit(folder):
    roomy = figures(folder, "--device-memory 80GiB")
    gib = (roomy["weight_bytes"] + 16000 * roomy["kv_bytes_per_token"]) / GIB + 3
    flags = f"--device-memory {gib:.1f}GiB --max-model-len 16000"
    limit = figures(folder, flags)["max_image_tokens"]
    assert limit < 16000 and f"at most {limit:,} tokens" in run(folder, flags).stdout
    assert roomy["max_image_tokens"] is None


def test_a_dry_run_applies_that_limit(built, tmp_path, monkeypatch):
    plan_here = EngineBuilder.plan_here
    monkeypatch.setattr(
        EngineBuilder, "plan_here", lambda self: replace(plan_here(self), max_item_rows=20)
    )
    picture(90, 50).save(tmp_path / "a.png")
    manifest = write_manifest(tmp_path / "list.csv", ["image"], [("a.png",)])

    def estimate(**options):
        spec = spec_of(built("qwen2_vl").folder, manifest, tmp_path / "out", options)
        return dry_run.estimate(spec, int)

    assert estimate().reduced == estimate(max_model_len=900).reduced == 1
    assert "encodes at most 20" in estimate(detail="high").unreadable.first[0][1]


def test_an_image_beyond_that_limit_is_reduced_or_fails_alone(built):
    with LLM(built("qwen2_vl").folder, dtype="float32") as llm:
        processor = llm._engine.processor
        processor.settings = replace(processor.settings, max_item_rows=20)
        chats = [Case("What is it?", [picture(90, 50)]).messages for _ in range(2)]
        chats[0][0]["content"][0]["detail"] = "high"
        refused, reduced = llm.chat(chats, greedy(1))
    assert "encodes at most 20" in refused.error and "max_pixels" in refused.error
    assert reduced.detail_reduced and 10 < reduced.num_image_tokens <= 20


def test_an_image_part_may_have_its_own_pixel_limits(built):
    folder = built("qwen2_vl").folder
    image = picture(90, 50)
    limits = [{"max_pixels": 700}, {"min_pixels": 9000, "max_pixels": 20000}, {}]
    oracle = Qwen2VLImageProcessorPil.from_pretrained(folder)
    expected = []
    for own in limits:
        size = {
            "shortest_edge": own.get("min_pixels", 256),
            "longest_edge": own.get("max_pixels", 2000),
        }
        expected.append(int(oracle(image, size=size)["image_grid_thw"].prod()) // 4)
    parts = [{"type": "image_url", "image_url": {"url": "a"}} | own for own in limits]
    # As the server and a batch job pass a message on.
    message = Message(role="user", content=parts).for_engine({"a": encoded(image)})
    chat = Chat(messages=[message], mm_processor_kwargs={"max_pixels": 2000})
    with LLM(folder, dtype="float32") as llm:
        size = llm._engine.processor.measure(with_fetched_images(chat, ImageLimits()))
    assert [image.tokens for image in size.images] == expected


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_other_models_refuse_such_limits(tiny, model_impl):
    part = {"type": "image", "image": picture(9, 9), "max_pixels": 700}
    with LLM(tiny, model_impl=model_impl) as llm:
        (output,) = llm.chat([[{"role": "user", "content": [part]}]], greedy(1))
    assert "max_pixels" in output.error and "image part" in output.error


def test_a_template_that_takes_only_text_still_gets_the_images(built):
    """Qwen2.5-VL's tokenizer has one, and some fine-tunes are saved with no other."""
    family = built("qwen2_5_vl")
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
        "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    with LLM(family.folder, dtype="float32", chat_template=template) as llm:
        (output,) = llm.chat([family.cases[3].messages], family.expected[3].params)
    family.expected[3].check(output)
