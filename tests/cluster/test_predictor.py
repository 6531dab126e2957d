"""`LLMImagePredictor` in `map_batches`, on a real Ray."""

import pyarrow as pa
import pytest
import ray

from foveate import LLMImagePredictor
from foveate.cluster.columns import ANSWER_SCHEMA
from foveate.cluster.embedded import start_embedded_ray
from tests.support.idefics3 import Case
from tests.support.pictures import encoded, picture

IMAGES = {f"{n}.png": picture(40 + 9 * n, 70 - 5 * n, n) for n in range(5)}
PROMPT = "What is this?"
SAMPLING = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster():
    start_embedded_ray(num_cpus=2)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def text_for(tiny_reference):
    def text(*images):
        tokens = tiny_reference.answer(Case(PROMPT, list(images)), 8).token_ids
        return tiny_reference.processor.decode(tokens, skip_special_tokens=True)

    return text


@pytest.fixture(scope="module")
def arguments(tiny):
    return {"model": str(tiny), "prompt": PROMPT, "sampling_params": SAMPLING, "dtype": "float32"}


@pytest.mark.parametrize(
    ("reader", "batch_format"),
    [("read_images", "numpy"), ("read_images", "pandas"), ("read_binary_files", "pyarrow")],
)
def test_rows_keep_their_columns_and_gain_answers(
    cluster, arguments, text_for, tmp_path, reader, batch_format
):
    for name, image in IMAGES.items():
        image.save(tmp_path / name)
    source = getattr(ray.data, reader)(str(tmp_path), include_paths=True, override_num_blocks=1)
    rows = source.map_batches(
        LLMImagePredictor,
        fn_constructor_kwargs=arguments,
        batch_format=batch_format,
        batch_size=3,
        compute=ray.data.ActorPoolStrategy(size=1),
    ).take_all()
    got = {row["path"].rpartition("/")[2]: row["generated_text"] for row in rows}
    assert got == {name: text_for(image) for name, image in IMAGES.items()}
    assert len(rows[0]) == 2 + len(ANSWER_SCHEMA)


def test_bad_rows_fail_alone_and_the_schema_never_changes(arguments, text_for):
    predictor = LLMImagePredictor(**arguments)
    first, second = IMAGES["0.png"], IMAGES["1.png"]
    cells = [[encoded(first), encoded(second)], [b"junk"], None, [encoded(first)]]
    table = pa.table({"images": cells, "label": [1, 2, 3, 4]})
    mixed = predictor(table)
    assert mixed["generated_text"].to_pylist() == [
        text_for(first, second),
        None,
        None,
        text_for(first),
    ]
    assert mixed["finish_reason"].to_pylist() == ["length", "error", "error", "length"]
    assert mixed["error"].is_null().to_pylist() == [True, False, False, True]
    assert predictor(table[1:3]).schema == predictor(table[3:]).schema == mixed.schema


def test_mistakes_about_columns_and_sampling_are_explained(arguments):
    with pytest.raises(ValueError, match="leave out n"):
        LLMImagePredictor(**arguments | {"sampling_params": {"n": 2}})
    predictor = LLMImagePredictor(**arguments)
    with pytest.raises(ValueError, match="image_column"):
        predictor(pa.table({"photo": [b""]}))
    with pytest.raises(ValueError, match="overwrite the columns error"):
        predictor(pa.table({"path": ["a"], "error": ["b"]}))
