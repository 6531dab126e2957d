"""`LLMImagePredictor` in `map_batches`, on a real Ray."""

import json
import threading

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from foveate import LLMImagePredictor
from foveate.cluster.data.columns import OUTPUT_SCHEMA
from tests.support.checkpoints.idefics3 import Case
from tests.support.pictures import encoded, picture
from tests.support.web import WebServer

IMAGES = {f"{n}.png": picture(40 + 9 * n, 70 - 5 * n, n) for n in range(5)}
PROMPT = "What is this?"
SAMPLING = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture
def cluster(cpu_node):
    with cpu_node.job():
        yield


@pytest.fixture(scope="module")
def text_for(tiny_reference):
    def text(*images):
        tokens = tiny_reference.answer(Case(PROMPT, list(images)), 8).token_ids
        return tiny_reference.processor.decode(tokens, skip_special_tokens=True)

    return text


@pytest.fixture(scope="module")
def arguments(tiny):
    return {"model": str(tiny), "prompt": PROMPT, "sampling_params": SAMPLING, "dtype": "float32"}


class TestOnRay:
    @pytest.mark.parametrize(
        ("reader", "batch_format"),
        [
            pytest.param("read_images", "numpy", marks=pytest.mark.slow),
            pytest.param("read_images", "pandas", marks=pytest.mark.slow),
            pytest.param("read_binary_files", "pyarrow", marks=pytest.mark.slow),
        ],
    )
    def test_rows_keep_their_columns_and_gain_answers(
        self, cluster, arguments, text_for, tmp_path, reader, batch_format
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
        assert len(rows[0]) == 2 + len(OUTPUT_SCHEMA)

    @pytest.mark.slow
    @pytest.mark.parametrize("preprocessors", [0, 1])
    def test_with_apply_a_slow_row_delays_no_other_batch(
        self, cluster, arguments, text_for, tmp_path, preprocessors
    ):
        others_finished = threading.Event()
        with WebServer({name: encoded(image) for name, image in IMAGES.items()}) as web:
            web.before_each = lambda path: path == "/0.png" and others_finished.wait(200)
            cells = [{"bytes": None, "path": f"{web.url}/{name}"} for name in IMAGES]
            table = pa.table({"image": cells, "name": [*IMAGES], "prompt": [PROMPT] * 5})
            pq.write_table(table, tmp_path / "rows.parquet")
            source = ray.data.read_parquet(tmp_path, override_num_blocks=1)
            answers = LLMImagePredictor.apply(
                source, batch_size=1, preprocessors=preprocessors, **arguments | {"prompt": None}
            )
            rows = []
            for bundle in answers.iter_internal_ref_bundles():
                rows += [row for block in ray.get(bundle.block_refs) for row in block.to_pylist()]
                if len(rows) == 4:
                    others_finished.set()
        assert rows[-1]["name"] == "0.png" and len(rows[0]) == 3 + len(OUTPUT_SCHEMA)
        got = {row["name"]: row["generated_text"] for row in rows}
        assert got == {name: text_for(image) for name, image in IMAGES.items()}


@pytest.mark.parametrize("form", ["pyarrow", "pandas", "numpy"])
def test_per_row_prompts_and_messages(arguments, text_for, form):
    def answers(**columns):
        table = pa.table(columns)
        frame = table.to_pandas()
        arrays = {name: frame[name].to_numpy(object, na_value=None) for name in columns}
        result = predictor({"pyarrow": table, "pandas": frame, "numpy": arrays}[form])
        assert result.select(range(len(columns), result.num_columns)).schema == OUTPUT_SCHEMA
        return result["generated_text"].to_pylist()

    def user(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": PROMPT}]}]

    predictor = LLMImagePredictor(**arguments | {"prompt": None})
    first, second = IMAGES["0.png"], IMAGES["1.png"]
    cells, expected = [{"bytes": encoded(first), "path": "0.png"}] * 2, text_for(first)
    assert answers(image=cells, prompt=[PROMPT, None]) == [expected, None]
    assert answers(image=cells, messages=[user(), user({"type": "image"})]) == [expected] * 2
    assert answers(image=cells, messages=[json.dumps(user()), "{"]) == [expected, None]
    with_image = user({"type": "image", "image": encoded(second)})
    assert answers(messages=[with_image, user(), None]) == [text_for(second), text_for(), None]


def test_a_system_prompt(arguments, tiny_reference):
    case = Case(PROMPT, [IMAGES["0.png"]])
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    text = tiny_reference.processor.apply_chat_template(
        [system, *case.messages], add_generation_prompt=True
    )
    expected = tiny_reference.processor(text=text, images=case.images)["input_ids"][0]
    predictor = LLMImagePredictor(**arguments, system_prompt="Be brief.")
    result = predictor(pd.DataFrame({"bytes": [encoded(case.images[0])]}))
    assert result["prompt_tokens"].to_pylist() == [len(expected)]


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


def test_bad_columns_and_sampling_are_explained(arguments):
    with pytest.raises(ValueError, match="leave out n"):
        LLMImagePredictor(**arguments | {"sampling_params": {"n": 2}})
    predictor = LLMImagePredictor(**arguments)
    with pytest.raises(ValueError, match="image_column"):
        predictor(pa.table({"photo": [b""]}))
    with pytest.raises(ValueError, match="overwrite the columns error"):
        predictor(pa.table({"path": ["a"], "error": ["b"]}))
