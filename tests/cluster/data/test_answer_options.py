"""The predictor's typed columns, logprobs, templates and seeds, and a pipeline that resumes."""

import json
import os
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from foveate import LLMImagePredictor, ResumableSink
from foveate.cluster.data.columns import OUTPUT_SCHEMA
from tests.support.checkpoints.idefics3 import Case
from tests.support.clusters import live_actors
from tests.support.pictures import encoded, picture
from tests.support.web import WebServer

IMAGE = picture(90, 50)
PNG = encoded(IMAGE)
PROMPT = "What is this?"
FOUR_TOKENS = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def cluster(cpu_node):
    with cpu_node.job():
        yield


@pytest.fixture(scope="module")
def expected(tiny_reference):
    tokens = tiny_reference.answer(Case(PROMPT, [IMAGE]), 4).token_ids
    return tiny_reference.processor.decode(tokens, skip_special_tokens=True)


def predict(model, columns, **options):
    return LLMImagePredictor(str(model), **options)(pa.table(columns))


def test_choices_and_a_schema_give_typed_columns(tiny):
    rows = {"image": [PNG, b"junk"]}
    good, bad = predict(tiny, rows, prompt=PROMPT, choices=["yes", "no"]).to_pylist()
    assert list(good) == ["image", *OUTPUT_SCHEMA.names, "label", "probability"]
    assert good["label"] in ("yes", "no") and 0.5 <= good["probability"] <= 1
    assert (bad["label"], bad["probability"]) == (None, None)
    schema = {"type": "object", "properties": {"day": {"type": "boolean"}}, "required": ["day"]}
    table = predict(tiny, rows, prompt=PROMPT, json_schema=schema | {"additionalProperties": False})
    assert table["day"].to_pylist() == [json.loads(table["generated_text"][0].as_py())["day"], None]
    with pytest.raises(ValueError, match="overwrite the columns label"):
        predict(tiny, rows | {"label": [1, 2]}, prompt=PROMPT, choices=["yes", "no"])
    with pytest.raises(ValueError, match="two or more different labels"):
        predict(tiny, rows, prompt=PROMPT, choices="yes,no")
    with pytest.raises(ValueError, match="give only one"):
        predict(tiny, rows, prompt=PROMPT, choices=["a", "b"], json_schema=schema)


def test_logprobs_are_those_of_transformers(tiny, tiny_reference):
    inputs = tiny_reference.inputs(Case(PROMPT, [IMAGE]))
    best = tiny_reference.model(**inputs).logits[0, -1].log_softmax(-1).topk(2)
    sampling = FOUR_TOKENS | {"logprobs": 2}
    (row,) = predict(tiny, {"image": [PNG]}, prompt=PROMPT, sampling_params=sampling).to_pylist()
    top = row["logprobs"][0]["top_logprobs"]
    assert [entry["token_id"] for entry in top] == best.indices.tolist()
    assert [entry["logprob"] for entry in top] == pytest.approx(best.values.tolist(), abs=1e-3)
    steps = [step["logprob"] for step in row["logprobs"]]
    assert len(steps) == 4 and row["cumulative_logprob"] == pytest.approx(sum(steps))


def test_a_template_and_a_sharegpt_column(tiny, expected):
    rows = {"image": [PNG] * 2, "Word": ["this", None]}
    table = predict(tiny, rows, prompt_template="What is {word}?", sampling_params=FOUR_TOKENS)
    assert table["generated_text"].to_pylist() == [expected, None]
    with pytest.raises(ValueError, match="'words'"):
        predict(tiny, rows, prompt_template="What is {words}?")
    said = [{"from": "human", "value": f"<image>\n{PROMPT}"}, {"from": "gpt", "value": "A cat."}]
    for name, options in [("conversations", {}), ("chat", {"prompt_column": "chat"})]:
        table = predict(
            tiny, {"image": [PNG], name: [said]}, sampling_params=FOUR_TOKENS, **options
        )
        assert table["generated_text"].to_pylist() == [expected]


def test_a_rows_draws_follow_its_id(tiny):
    def texts(ids):
        options = {"prompt": PROMPT, "sampling_params": {"temperature": 2, "max_tokens": 16}}
        table = predict(tiny, {"image": [PNG] * len(ids), "key": ids}, id_column="key", **options)
        return table["generated_text"].to_pylist()

    first, second = texts([1, 2])
    assert first != second and texts([2, 1, 2]) == [second, first, second]


def test_a_users_pipeline_resumes(cluster, tmp_path):
    def write(count):
        with ResumableSink(tmp_path / "out", id_column="id", rows_per_part=10) as sink:
            with pytest.raises(ValueError, match="Another job is writing"):
                ResumableSink(tmp_path / "out").__enter__()
            rows = sink.skip_finished(ray.data.range(count, override_num_blocks=3))
            rows.map(lambda row: row | {"run": count}).write_datasink(sink)
            return sink

    write(30)
    sink = write(45)
    table = pq.read_table(tmp_path / "out").sort_by("id")
    assert table.to_pydict() == {"id": [*range(45)], "run": [30] * 30 + [45] * 15}
    with pytest.raises(ValueError, match="written twice"):
        ray.data.range(3).write_datasink(sink)
    with ResumableSink(tmp_path / "out", "run") as other, pytest.raises(ValueError, match="'id'"):
        other.skip_finished(ray.data.range(3))


@pytest.mark.slow
def test_a_row_that_kills_its_actor_fails_alone(cluster, tiny, expected):
    def crash(path):
        for actor in live_actors("MapWorker(MapBatches(Predict))") if path.endswith("?5") else ():
            if actor["State"] == "ALIVE":
                os.kill(actor["Pid"], signal.SIGKILL)

    with WebServer({"a.png": PNG}) as web:
        web.before_each = crash
        rows = ray.data.from_arrow(pa.table({"url": [f"{web.url}/a.png?{n}" for n in range(12)]}))
        options = {"model": str(tiny), "prompt": PROMPT, "sampling_params": FOUR_TOKENS}
        answers = LLMImagePredictor.apply(rows, **options).take_all()
    got = {int(row["url"].partition("?")[2]): row["generated_text"] for row in answers}
    assert len(answers) == 12 and got == dict.fromkeys(range(12), expected) | {5: None}


@pytest.mark.parametrize("overlap", [False, True])
def test_one_line_says_how_to_keep_the_engine_full(tiny, monkeypatch, caplog, overlap):
    predictor = LLMImagePredictor(str(tiny), prompt=PROMPT)
    predictor._may_advise = True  # as in a Ray actor
    monkeypatch.setattr(predictor, "_predict", lambda batch: batch and predictor(None))
    for _ in range(4):
        predictor(overlap)
    assert caplog.text.count("max_concurrent_calls_per_actor") == (not overlap)
