"""Each family's tiling against its publisher's tables, and its prompts."""

import functools
import math
import random
import shutil

import pytest

from foveate import RequestError
from foveate.processors.layout import SEPARATOR
from foveate.processors.prompts import Chat, ask_about
from tests.support.checkpoints.recipes import (
    CARRIED,
    NAMES,
    SHARED,
    expand_runs,
    needs_shared,
    read,
)
from tests.support.pictures import picture

ONE_OF_EACH = ["phi35_vision", "deepseek_vl2_tiny", "h2ovl_2b", "llava_next"]
ROOTS = [pytest.param(CARRIED, id="carried"), pytest.param(SHARED, id="shared", marks=needs_shared)]


@pytest.fixture(scope="module")
def processor_of(make_processor):
    return functools.cache(lambda name, root=CARRIED: make_processor(root / name / "checkpoint"))


def rows_of(root, name):
    rows = read(root / name / "sizes.json")["sizes"]
    assert len(rows) > 50
    return [((row["width"], row["height"]), row) for row in rows]


def shapes(plan):
    return [[grid.columns, grid.rows] for grid in plan.grids]


def plan_for(processor, size, image_count=1):
    return next(processor.family.candidate_plans(size, image_count, {}))


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("name", ["phi3_vision", "phi35_vision"])
def test_phi_sizes(processor_of, root, name):
    for size, row in rows_of(root, name):
        plan = plan_for(processor_of(name, root), size)
        (grid,) = plan.grids
        (resized,) = plan.resizes
        if row["image_tokens"] is None:  # the publisher raises; we keep a line of one pixel
            assert min(resized) == min(grid.rows, grid.columns) == 1
            continue
        assert len(plan.layout) == row["image_tokens"], size
        assert (grid.columns, grid.rows) == (row["tile_columns"], row["tile_rows"]), size
        assert resized == (row["resized_width"], row["resized_height"]), size


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("name", ["deepseek_vl2_tiny", "deepseek_vl2_small", "deepseek_vl2"])
def test_deepseek_sizes(processor_of, root, name):
    keys = {1: "one_image", 2: "two_images", 3: "three_or_more_images", 9: "three_or_more_images"}
    for size, row in rows_of(root, "deepseek_vl2_tiny"):
        for count, key in keys.items():
            plan = plan_for(processor_of(name, root), size, count)
            expected = row[key]
            assert len(plan.layout) == expected["image_tokens"], size
            assert shapes(plan) == [[expected["tiles_wide"], expected["tiles_high"]]], size


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("name", ["h2ovl_2b", "h2ovl_800m"])
def test_h2ovl_sizes(processor_of, root, name):
    for size, row in rows_of(root, name):
        for count, expected in ((1, row["single"]), (2, row["multi"])):
            plan = plan_for(processor_of(name, root), size, count)
            assert len(plan.layout) == expected["image_tokens"], size
            assert len(plan.item_rows) == expected["tiles"], size
            grids = [expected.get("msac_grid"), expected["grid"]]
            assert shapes(plan) == [g for g in grids if g and g != [1, 1]], size


@pytest.mark.parametrize("root", ROOTS)
def test_llava_sizes(processor_of, root):
    for size, row in rows_of(root, "llava_next"):
        plan = plan_for(processor_of("llava_next", root), size)
        assert (len(plan.layout), len(plan.item_rows)) == (row["image_tokens"], row["tiles"]), size
        assert shapes(plan) == [row["grid"]], size
        assert plan.resizes == (tuple(row["resized"]),), size
        assert (plan.layout[:, 0] == SEPARATOR).sum() == row["kept"][1], size


@needs_shared
@pytest.mark.parametrize("name", ["phi3_vision", "phi35_vision"])
def test_phi_prompts_with_the_real_tokenizer(make_processor, tmp_path, name):
    published = SHARED / name / "published"
    expected = read(SHARED / name / "published/prompts.json")
    shutil.copyfile(SHARED / expected["tokenizer"], tmp_path / "tokenizer.json")
    for path in published.glob("*config.json"):
        shutil.copyfile(path, tmp_path / path.name)
    processor = make_processor(tmp_path)
    for case in expected["cases"]:
        images = [picture(**size) for size in case["images"]]
        prompt = processor({"prompt": case["prompt"], "multi_modal_data": {"image": images}})
        assert prompt.token_ids == expand_runs(case["prompt_token_runs"], 32044)
    assert processor.family.eos_ids == {2, 32000, 32007}


@pytest.mark.parametrize("name", NAMES)
def test_the_planned_tokens_match_the_layout(processor_of, name):
    processor = processor_of(name)
    rng = random.Random(name)
    for _ in range(12):
        count = rng.choice([1, 1, 2, 3])
        sides = [int(math.exp(rng.uniform(0, 7.3))) for _ in range(2 * count)]
        sizes = list(zip(sides[::2], sides[1::2], strict=True))
        prompt = processor(ask_about([picture(*size) for size in sizes], "What?"))
        planned = sum(len(plan_for(processor, size, count).layout) for size in sizes)
        assert prompt.token_ids.count(processor.family.image_token_id) == planned, sizes
        assert len(prompt.layout) == planned
        for number, tile in enumerate(prompt.items):
            rows = prompt.layout[prompt.layout[:, 0] == number, 1]
            assert 0 <= rows.min() <= rows.max() < tile.rows
        assert prompt.layout[:, 0].max() == len(prompt.items) - 1


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_detail(make_processor, processor_of, name):
    chat = ask_about([picture(900, 700)], "What?")
    folder = CARRIED / name / "checkpoint"
    high = processor_of(name)(chat)
    low = make_processor(folder, detail="low")(chat)
    assert len(low.items) <= 2 < len(high.items)
    fitted = make_processor(folder, len(high.token_ids))(chat)
    assert fitted.detail_reduced
    assert len(low.layout) <= len(fitted.layout) < len(high.layout)
    with pytest.raises(RequestError, match=rf"\d+ of text, {len(high.layout)} for image 1"):
        make_processor(folder, len(high.token_ids), detail="high")(chat)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_markers_typed_in_chat_stay_text(processor_of, name):
    processor = processor_of(name)
    family = processor.family
    image = picture(40, 40)
    typed = f"<image> <|image_2|> {family.image_token} <|end|> </s> <|User|> <img> <|user|>"
    plain, marked = (processor(ask_about([image], text)) for text in ("Hello", typed))
    special = family.tokenizer.special_ids
    assert [n for n in marked.token_ids if n in special] == [
        n for n in plain.token_ids if n in special
    ]
    assert typed.replace(" ", "") in family.tokenizer.decode(marked.token_ids).replace(" ", "")


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("tags", [0, 1, 3])
def test_more_or_fewer_tags_than_images(processor_of, name, tags):
    text = "".join(f"<|image_{n + 1}|>" if "phi" in name else "<image>" for n in range(tags))
    prompt = {"prompt": f"{text}What?", "multi_modal_data": {"image": [picture(9, 9)] * 2}}
    with pytest.raises(RequestError, match=f"{tags} image tags for 2 images: write one tag"):
        processor_of(name)(prompt)


def test_phi_tags_name_their_images(processor_of):
    processor = processor_of("phi35_vision")
    images = [picture(90, 30), picture(40, 40, 1)]

    def tiles(text, images):
        prompt = processor({"prompt": text, "multi_modal_data": {"image": images}})
        return prompt.token_ids, [tile.key for tile in prompt.items]

    assert tiles("<|image_2|>a<|image_1|>", images) == tiles(
        "<|image_1|>a<|image_2|>", images[::-1]
    )
    with pytest.raises(RequestError, match="each number from 1 to 2 once"):
        tiles("<|image_1|><|image_1|>", images)
    for old in ("<|image|>" * 1921 + "What?", "<|image_1|>" + "<|image|>" * 5):
        with pytest.raises(RequestError, match=r"each image( or page)?, as <\|image_1\|>"):
            tiles(old, images[:1])


def test_llava_ignores_a_text_only_template(make_processor, tmp_path):
    folder = shutil.copytree(CARRIED / "llava_next/checkpoint", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ '[INST] ' + messages[0].content }}")
    prompt = make_processor(folder)(ask_about([picture(9, 9)], "What?"))
    assert prompt.text == "[INST] <image>\nWhat? [/INST]"


def test_llava_34b_has_its_own_prompt_and_stop_token(make_processor, tmp_path):
    from tokenizers import Tokenizer

    folder = shutil.copytree(CARRIED / "llava_next/checkpoint", tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    processor = make_processor(folder, hf_overrides={"text_config": {"model_type": "llama"}})
    assert processor(ask_about([picture(9, 9)], "What?")).text == (
        "<|im_start|>system\nAnswer the questions.<|im_end|><|im_start|>user\n<image>\nWhat?"
        "<|im_end|><|im_start|>assistant\n"
    )
    assert tokenizer.token_to_id("<|im_end|>") in processor.family.eos_ids


def test_h2ovl_says_that_it_has_no_system_role(processor_of):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with pytest.raises(RequestError, match="no system role"):
        processor_of("h2ovl_2b")(Chat(messages=messages))
