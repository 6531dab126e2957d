"""What the predictor does with each column of a row: uses it, keeps it, or says that it did not."""

import json
from collections import OrderedDict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
from ray.data.block import BlockAccessor

from foveate import LLMImagePredictor, SamplingParams
from tests.support.checkpoints.idefics3 import Case
from tests.support.pictures import encoded, picture

IMAGE = picture(90, 50)
PNG = encoded(IMAGE)
PROMPT = "What is this?"
MESSAGES = [{"role": "user", "content": PROMPT}]
FORMATS = ["pyarrow", "pandas", "numpy"]


@pytest.fixture
def cluster(cpu_node):
    with cpu_node.job():
        yield


@pytest.fixture(scope="module")
def arguments(tiny):
    sampling = {"max_tokens": 6, "ignore_eos": True}
    return {"model": str(tiny), "sampling_params": sampling, "dtype": "float32"}


@pytest.fixture(scope="module")
def predictor(arguments):
    return LLMImagePredictor(**arguments)


@pytest.fixture(scope="module")
def expected(tiny_reference):
    def text(tokens=6, images=(IMAGE,), **generation):
        answer = tiny_reference.answer(Case(PROMPT, list(images)), tokens, **generation)
        return tiny_reference.processor.decode(answer.token_ids, skip_special_tokens=True)

    return text


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    return str(tmp_path / "a.png")


def batch_of(form, **columns):
    """The batch that Ray Data makes of an Arrow block."""
    return BlockAccessor.for_block(pa.table(columns)).to_batch_format(form)


def questions(form, count=1, **columns):
    return batch_of(form, image=[PNG] * count, prompt=[PROMPT] * count, **columns)


def texts(table):
    return table["generated_text"].to_pylist()


def test_a_pandas_pipeline_on_ray(cluster, arguments, expected, path):
    thumbnail = picture(8, 8)
    row = {"messages": MESSAGES, "image_path": path, "source": Path("a"), "thumbnail": thumbnail}
    rows = [row | {"n": n, "sampling_params": {"max_tokens": n}} for n in (2, 4)]
    answers = ray.data.from_items(rows).map_batches(
        LLMImagePredictor,
        fn_constructor_kwargs=arguments,
        batch_format="pandas",
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    rows = answers.take_all()
    assert {row["n"]: row["generated_text"] for row in rows} == {2: expected(2), 4: expected(4)}
    assert [(row["source"], row["thumbnail"]) for row in rows] == [(Path("a"), thumbnail)] * 2


@pytest.mark.slow
def test_preprocessors_pass_on_a_rows_settings(cluster, arguments, expected):
    row = {"prompt": PROMPT, "image": PNG}
    rows = [row | {"n": n, "sampling_params": {"max_tokens": n}} for n in (2, 4)]
    rows = LLMImagePredictor.apply(ray.data.from_items(rows), preprocessors=1, **arguments)
    answers = {row["n"]: row["generated_text"] for row in rows.take_all()}
    assert answers == {2: expected(2), 4: expected(4)}


@pytest.mark.slow
def test_the_actors_of_apply_draw_independently(cluster, arguments):
    rows = ray.data.from_items([{"prompt": PROMPT, "image": PNG}])
    sampling = {"temperature": 100, "max_tokens": 16, "ignore_eos": True}
    answers = LLMImagePredictor.apply(rows, **arguments | {"sampling_params": sampling})
    (first,) = answers.take_all()
    (second,) = answers.take_all()  # a new actor
    assert first["generated_text"] != second["generated_text"]


def test_replicas_draw_alike_only_with_a_seed(arguments):
    def draw(**options):
        sampling = {"temperature": 100, "max_tokens": 16, "ignore_eos": True}
        replica = LLMImagePredictor(**arguments | {"sampling_params": sampling}, **options)
        return texts(replica(questions("pyarrow")))[0]

    assert len({draw(), draw(), draw(seed=None)}) == 3
    assert draw(seed=0) == draw(seed=0)


@pytest.mark.parametrize("name", ["image_path", "image_url", "Image", "Image Path"])
def test_messages_get_the_image_of_a_usual_column(predictor, expected, path, name):
    assert expected() != expected(images=())
    assert texts(predictor(pa.table({"messages": [MESSAGES], name: [path]}))) == [expected()]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("file_name", "scans/1.JPG"),
        ("photo", PNG),
        ("photo_link", "https://example.com/17"),
        ("frames", [IMAGE]),
        ("pixels", np.asarray(IMAGE)),
        ("scan", {"bytes": PNG, "path": None}),
        ("multimodal_data", {"image": [IMAGE]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_that_would_be_dropped_fail_the_job(predictor, name, cell):
    with pytest.raises(ValueError, match=f"image_column='{name}'"):
        predictor(pd.DataFrame({"messages": [MESSAGES], name: [cell]}))


def test_text_only_rows(arguments, predictor, expected, caplog):
    others = {"file": ["notes.txt"], "digest": [b"\x01\x02"], "page": ["https://example.com/a"]}
    others["expires"] = pa.array([2**31 - 1], pa.date32())  # beyond Python's dates
    assert texts(predictor(pa.table({"messages": [MESSAGES], **others}))) == [expected(images=())]
    without_images = LLMImagePredictor(**arguments, image_column=False)
    table = pa.table({"messages": [MESSAGES], "image": [PNG], "photo": [PNG]})
    assert texts(without_images(table)) == [expected(images=())]
    assert not caplog.messages


def test_unused_columns_are_named_once(predictor, caplog):
    own_image = [{"role": "user", "content": [{"type": "image", "image": PNG}]}]
    unused = {"prompt": ["Why?"], "temperature": [2], "model": ["lora"], "mask": [PNG]}
    for _ in range(2):
        predictor(pa.table({"messages": [own_image], "bytes": [PNG], "path": ["a.png"], **unused}))
    for words in (*(f"column {name!r}" for name in unused), "image column is not used"):
        assert caplog.text.count(words) == 1
    assert "'path'" not in caplog.text


@pytest.mark.parametrize("form", FORMATS)
def test_each_row_has_its_own_sampling_params(predictor, expected, form):
    cells = [{"max_tokens": 3}, {"repetition_penalty": 0.1, "stop": ["\0"]}, None]
    wanted = [expected(3), expected(repetition_penalty=0.1), expected()]
    assert len(set(wanted)) == 3
    assert texts(predictor(questions(form, 3, sampling_params=cells))) == wanted
    as_json = [cell and json.dumps(cell) for cell in cells]
    assert texts(predictor(questions(form, 3, sampling_params=as_json))) == wanted
    maps = pa.array([[("max_tokens", 3)], []], pa.map_(pa.string(), pa.int64()))
    assert texts(predictor(questions(form, 2, sampling_params=maps))) == wanted[::2]


def test_bad_sampling_params_fail_their_row_alone(predictor, expected):
    causes = {"max_tokens": {"max_token": 2}, "leave out n": {"n": 2}, "give a dict": "{'a': 1}"}
    good = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    frame = pd.DataFrame(
        {"image": PNG, "prompt": PROMPT, "sampling_params": [*causes.values(), good]}
    )
    result = predictor(frame)
    assert texts(result) == [None, None, None, expected(2)]
    for cause, error in zip(causes, result["error"].to_pylist(), strict=False):
        assert cause in error


def test_a_rows_seed_does_not_undo_the_jobs_temperature(arguments, expected):
    sampling = arguments["sampling_params"] | {"temperature": 0}
    greedy = LLMImagePredictor(**arguments | {"sampling_params": sampling})
    assert texts(greedy(questions("pyarrow", sampling_params=[{"seed": 1}]))) == [expected()]


def test_a_rows_system_prompt_and_processor_options(predictor, tiny_reference):
    def length(messages, **options):
        text = tiny_reference.processor.apply_chat_template(messages, add_generation_prompt=True)
        return len(tiny_reference.processor(text=text, images=[IMAGE], **options)["input_ids"][0])

    messages = Case(PROMPT, [IMAGE]).messages
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    columns = {
        "system_prompt": ["Be brief.", None, None],
        "mm_processor_kwargs": [None, {"do_image_splitting": False}, None],
    }
    assert predictor(questions("pandas", 3, **columns))["prompt_tokens"].to_pylist() == [
        length([system, *messages]),
        length(messages, do_image_splitting=False),
        length(messages),
    ]


@pytest.mark.parametrize("form", ["pandas", "numpy"])
def test_objects_come_out_as_they_went_in(predictor, form):
    columns = {
        "image": [IMAGE, IMAGE],
        "prompt": [PROMPT, PROMPT],
        "tuples": [(1, 2), (3, 4)],
        "sets": [{1}, {2}],
        "dicts": [{"a": 1}, {"b": 2}],
        "ordered": [OrderedDict(a=1), OrderedDict(a=2)],
        "text_and_bytes": ["a", b"b"],
        "numbers": [1, 2.5],
        "times": [datetime(2020, 1, 1, tzinfo=UTC), datetime(2021, 1, 1, tzinfo=UTC)],
        "lists": [[1], [2, 3]],
        "structs": [{"a": 1}, {"a": 2}],
    }
    frame = pd.DataFrame(columns, dtype=object)
    result = predictor(frame if form == "pandas" else {n: frame[n].to_numpy() for n in frame})
    for name, cells in columns.items():
        kept = result[name].to_pylist()
        assert (kept, [*map(type, kept)]) == (cells, [*map(type, cells)]), name
    # Plain values keep types that Parquet can store.
    assert result["lists"].type == pa.list_(pa.int64())
    assert result["structs"].type == pa.struct({"a": pa.int64()})
