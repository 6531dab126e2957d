"""Downloads, typed columns, choices, the dry run and the report, all without Ray."""

import math
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from playwright.sync_api import sync_playwright
from pydantic import BaseModel

from foveate.cli.report import report
from foveate.cluster.batch.dry_run import estimate
from foveate.cluster.batch.output.folder import OutputFolder, encode_part, read_part
from foveate.cluster.batch.summary import Summary
from foveate.cluster.data import fetching
from foveate.cluster.data.answer_columns import AnswerColumns
from foveate.cluster.data.choices import Chooser
from foveate.cluster.data.columns import ERROR_CODE_COLUMN, OUTPUT_SCHEMA, append_columns
from foveate.cluster.data.inference import RowPredictor, RowPreprocessor, RowRequest, failed_output
from foveate.cluster.storage import Location
from foveate.processors.errors import ErrorCode, ModelExecutionError, RequestError
from foveate.processors.media.fetch_policy import FetchPolicy
from foveate.processors.prompts import ask_about
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from tests.support.checkpoints.idefics3 import Case
from tests.support.jobs import PROMPT, spec_of, write_manifest
from tests.support.pictures import encoded, picture

FOUR_TOKENS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def predictor(tiny):
    return RowPredictor(EngineOptions(model=str(tiny), max_image_bytes=50_000))


def ask(predictor, *images, prompt=PROMPT):
    return predictor(
        [RowRequest(ask_about([item], prompt)) for item in images], [FOUR_TOKENS] * len(images)
    )


def test_only_transient_download_failures_are_retried(predictor, web, texts, monkeypatch):
    delays = [delay / 100 for delay in fetching._POLICY.retry_delays]
    monkeypatch.setattr(fetching, "_POLICY", FetchPolicy(retry_delays=delays))
    web.faults.update({"0.png": [503, 429, 0], "1.png": [500] * 4, "2.png": [403]})
    answers = ask(predictor, *(f"{web.url}/{n}.png?key=secret" for n in range(3)))
    assert answers[0]["generated_text"] == texts["0.png"]
    assert "500" in answers[1]["error"] and "403" in answers[2]["error"]
    assert [web.hits[f"/{n}.png?key=secret"] for n in range(3)] == [4, 4, 1]
    assert "secret" not in str(answers)


def test_each_kind_of_failure_has_its_cause(predictor, web, files):
    web.files["big.png"] = bytes(60_000)
    images = {
        f"{web.url}/absent": "download failed",
        f"{web.url}/big.png": "image too large",
        "/absent.png": "file not readable",
        b"junk": "damaged or not an image",
        files["0.png"][:200]: "damaged or not an image",
    }
    assert [answer[ERROR_CODE_COLUMN] for answer in ask(predictor, *images)] == [*images.values()]
    assert ask(predictor, files["0.png"], prompt="a" * 600)[0][ERROR_CODE_COLUMN] == "too long"


def test_an_error_keeps_its_code_between_processes(tiny, predictor):
    preprocessor = RowPreprocessor(EngineOptions(model=str(tiny)))
    requests = preprocessor([RowRequest(ask_about(["/absent.png"], PROMPT))])
    (output,) = predictor(pickle.loads(pickle.dumps(requests)), [FOUR_TOKENS])
    assert output[ERROR_CODE_COLUMN] == "file not readable"


def stored_causes(folder):
    return Summary.of(read_part(folder, 0, ["id", *OUTPUT_SCHEMA.names])).causes


def write_part(folder, table):
    (folder / "part-000000.parquet").write(encode_part(table))


def test_a_part_stores_error_codes_without_adding_a_column(tmp_path):
    outputs = [
        failed_output(RequestError("Cannot fetch", code=ErrorCode.PROMPT_TOO_LONG)),
        failed_output(RequestError()) | {"error": None},
        failed_output(ModelExecutionError("Cannot fetch")),
    ]
    ids = pa.table({"id": ["a", "b", "c"]})
    table = append_columns(ids, AnswerColumns(None, None).table(outputs))
    folder = Location(str(tmp_path))
    write_part(folder, table)
    assert pq.read_table(tmp_path).column_names == ["id", *OUTPUT_SCHEMA.names]
    assert stored_causes(folder) == {"too long": 1, "model or worker failed": 1}
    write_part(folder, read_part(folder, 0)[1:])  # as --retry-errors does
    assert stored_causes(folder) == {"model or worker failed": 1}


def test_a_part_without_codes_is_classified_by_its_messages(tmp_path):
    causes = {  # messages of Foveate 0.1.0
        "Cannot fetch http://h/a (HTTP Error 404: Not Found): check the URL.": "download failed",
        "Cannot read a.png: it is over the limit of 9 bytes.": "image too large",
        "Cannot read a.png: it is empty. Copy or send it again.": "damaged or not an image",
        "/images is not a file: give the path of one image.": "file not readable",
        "The prompt takes so many tokens that no label fits.": "too long",
        "The row has no image: fill in its image column.": "empty cell",
        "The answer was cut off before its JSON was complete.": "incomplete JSON",
        "The model failed on this request (KeyError: 1).": "model or worker failed",
        "The prompt is empty: give some text.": "bad parameters",
    }
    folder = Location(str(tmp_path))
    rows = pa.table({"id": list("abcdefghij"), "error": [None, *causes]})
    pq.write_table(rows, tmp_path / "part-000000.parquet")
    assert read_part(folder, 0)[ERROR_CODE_COLUMN].to_pylist() == [None, *causes.values()]


def test_tiles_for_a_longer_context_are_preprocessed_again(tiny, files, tiny_reference):
    options = EngineOptions(model=str(tiny))
    (request,) = RowPreprocessor(options)([RowRequest(ask_about([files["0.png"]], PROMPT))])
    short = RowPredictor(EngineOptions(model=str(tiny), max_model_len=60))
    assert len(request.processed.token_ids) > 60
    (answer,) = short([request], [FOUR_TOKENS])
    assert answer["detail_reduced"] and answer == ask(short, files["0.png"])[0]
    context = len(request.processed.token_ids) + 3
    tight = RowPredictor(EngineOptions(model=str(tiny), max_model_len=context))
    (answer,) = tight([request], [FOUR_TOKENS])
    assert answer["detail_reduced"] and answer["generated_tokens"] == 4


def test_a_label_s_probability_is_that_of_transformers(predictor, tiny_reference):
    image = picture(50, 40)
    inputs = tiny_reference.inputs(Case(PROMPT, [image]))

    def starts_with(text):
        tokens = torch.tensor([tiny_reference.processor.tokenizer.encode(text)])
        whole = torch.cat([inputs["input_ids"], tokens], 1)
        given = {**inputs, "input_ids": whole, "attention_mask": torch.ones_like(whole)}
        rows = tiny_reference.model(**given).logits[0, -len(tokens[0]) - 1 : -1].log_softmax(-1)
        return math.exp(rows.gather(1, tokens.T).sum().item())

    choices = ["a", "ab", "b", "c"]
    mass = {c: sum(map(starts_with, (c, f" {c}", c.title(), f" {c.title()}"))) for c in choices}
    mass["a"] -= mass["ab"]
    requests = [RowRequest(ask_about([item], PROMPT)) for item in (image, b"junk")]
    good, bad = Chooser(predictor, choices)(requests)
    best = max(mass, key=mass.get)
    assert good["label"] == good["generated_text"] == best
    assert good["probability"] == pytest.approx(mass[best] / sum(mass.values()), rel=1e-4)
    assert bad["error"] and "label" not in bad


class Item(BaseModel):
    name: str
    price: float | None
    parts: list["Item"] = []


class Receipt(BaseModel):
    id: int
    paid: bool
    items: list[Item]
    note: int | str = 0


def typed(schema, text, finish_reason="stop"):
    answer = failed_output(RequestError()) | {
        "generated_text": text,
        "finish_reason": finish_reason,
        "error": None,
    }
    return AnswerColumns(schema, None).table([answer])


def test_a_schema_gives_typed_columns():
    text = '{"id": 7, "paid": true, "items": [{"name": "Tea", "price": 2, "parts": [{"name": 1}]}]}'
    table = typed(Receipt.model_json_schema(), text).select(range(5, 10))
    item = {"name": pa.string(), "price": pa.float64(), "parts": pa.list_(pa.string())}
    assert table.schema.types[1:] == [
        pa.int64(),
        pa.bool_(),
        pa.list_(pa.struct(item)),
        pa.string(),
    ]
    items = [{"name": "Tea", "price": 2.0, "parts": ['{"name": 1}']}]
    assert table.to_pylist() == [
        {"error": None, "answer_id": 7, "paid": True, "items": items, "note": None}
    ]
    assert typed({"enum": [1, 2, None]}, "2")["answer"].to_pylist() == [2]
    assert typed({"type": "object"}, '{"a":1}')["answer"].to_pylist() == ['{"a": 1}']


@pytest.mark.parametrize(("text", "reason"), [("12", "length"), ("9" * 30, "stop")])
def test_json_that_cannot_be_typed_is_an_error_row_that_keeps_its_text(text, reason):
    (row,) = typed({"type": "integer"}, text, reason).to_pylist()
    assert (row["answer"], row["generated_text"]) == (None, text)
    assert row[ERROR_CODE_COLUMN] == "incomplete JSON"


def test_a_dry_run_reads_headers_and_writes_nothing(tiny, tiny_reference, web, tmp_path):
    large = picture(900, 700)
    (tmp_path / "cut.png").write_bytes(encoded(large)[:200])
    web.files["large.png"] = encoded(large)
    rows = [("cut.png", PROMPT), (f"{web.url}/large.png", PROMPT), ("absent.png", PROMPT)]
    rows += [("./cut.png", "a" * 600), ("././cut.png", "a" * 450)]
    manifest = write_manifest(tmp_path / "list.csv", ["image", "prompt"], rows)
    spec = spec_of(tiny, manifest, tmp_path / "out", prompt=None, limit=4)
    result = estimate(spec, lambda rows: None)
    tokens = tiny_reference.inputs(Case(PROMPT, [large]))["input_ids"].shape[1]
    assert (result.rows, result.prompt_tokens, result.longest) == (4, 2 * tokens, tokens)
    assert [item for item, _ in result.too_long.first] == ["./cut.png"]
    assert [item for item, _ in result.unreadable.first] == ["absent.png"]
    assert estimate(spec_of(tiny, manifest, tmp_path / "out", prompt=None), int).reduced == 1
    assert web.hits["/large.png"] == 2 and not (tmp_path / "out").exists()


def test_the_report_shows_thumbnails_and_runs_no_text(folder, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    markup = "\"'><script>document.title='run'</script><img src=x>"
    ids = [f"{n}{markup}" for n in range(3)]
    rows = [(item.replace('"', '""').join('""'), f"images/{n}.png") for n, item in enumerate(ids)]
    manifest = write_manifest(tmp_path / "list.csv", ["id", "image"], rows)
    (out := tmp_path / "out").mkdir()
    output = OutputFolder(Location(str(out)))
    record = {"inputs": [str(manifest)], "image_columns": [], "id_columns": [], "encoding": None}
    output.write_record(record | {"model": markup, "prompt": markup})
    answers = [
        failed_output(RequestError(markup)),
        *[failed_output(RequestError()) | {"generated_text": markup, "error": None}] * 2,
    ]
    kept = pa.table({"id": ids, markup: [markup] * 3})
    write_part(output.location, append_columns(kept, AnswerColumns(None, None).table(answers)))
    report(str(out), None, 200)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto((out / "_report.html").as_uri())
        assert page.locator("script").count() == 0
        widths = page.eval_on_selector_all("img", "all => all.map(item => item.naturalWidth)")
        assert widths == [49, 58, 40]
        assert page.inner_text("body").count(markup) == 2 + 3 * 4
