"""A job uses each row's own settings, and names the columns that it does not use."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate.cluster.batch.dry_run import estimate
from tests.cluster.batch.conftest import IMAGES
from tests.support.checkpoints.idefics3 import Case
from tests.support.jobs import PROMPT, Job, column_by_id, run, spec_of


def write_lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_each_row_has_its_own_sampling_params(cpu_node, flags, folder, tiny_reference, tmp_path):
    cells = {"two": {"max_tokens": 2}, "usual": None, "bad": {"top_p": 7}}
    rows = ({"id": n, "image": f"{folder}/0.png", "sampling_params": cells[n]} for n in cells)
    manifest = write_lines(tmp_path / "rows.jsonl", *rows)
    Job(manifest, tmp_path / "out", *flags, "--address", cpu_node.address).finish()
    tokens = tiny_reference.answer(Case(PROMPT, [IMAGES["0.png"]]), 4).token_ids
    two, usual = tiny_reference.processor.batch_decode(
        [tokens[:2], tokens], skip_special_tokens=True
    )
    answers = column_by_id(tmp_path / "out", "generated_text")
    assert answers == {"two": two, "usual": usual, "bad": None}
    assert "top_p" in column_by_id(tmp_path / "out", "error")["bad"]


def test_a_dry_run_counts_with_each_rows_settings(tiny, tiny_reference, folder, tmp_path):
    image = f"{folder}/0.png"
    options = {"do_image_splitting": False}
    manifest = write_lines(
        tmp_path / "rows.jsonl",
        {"id": "a", "image": image, "mm_processor_kwargs": options},
        {"id": "b", "image": image, "Sampling Params": {"top_p": 7}},
    )
    found = estimate(spec_of(tiny, manifest, tmp_path / "out"), lambda rows: None)
    inputs = tiny_reference.inputs(Case(PROMPT, [IMAGES["0.png"]], options))
    assert found.prompt_tokens == len(inputs["input_ids"][0])
    ((row_id, reason),) = found.unreadable.first
    assert row_id == "b" and "top_p" in reason


def test_resuming_compares_a_finished_rows_settings(tiny, tmp_path):
    def write(*cells):
        images = [f"{n}.png" for n in range(len(cells))]
        pq.write_table(pa.table({"image": images, "sampling_params": cells}), tmp_path / "a.pq")

    spec = spec_of(tiny, tmp_path / "a.pq", tmp_path / "out")
    write({"max_tokens": 2})
    run(spec)
    write({"max_tokens": 2}, {"max_tokens": 3})
    assert run(spec).asked == ["1.png"]
    write({"max_tokens": 9}, {"max_tokens": 3})
    with pytest.raises(ValueError, match=r"'0\.png' has changed, or its sampling_params"):
        run(spec)


def test_unused_columns_are_named(tiny, tmp_path, caplog):
    unused = {"messages": [], "prompt": "Why?", "max_tokens": 3, "after": "b.png"}
    row = {"image": "a.png", "model": "Golf", "label": "car", **unused}
    manifest = write_lines(tmp_path / "rows.jsonl", row)
    run(spec_of(tiny, manifest, tmp_path / "out", prompt="Is it a {model}?"))
    assert [message.split("'")[1] for message in caplog.messages] == [*unused]
    caplog.clear()
    image = {"bytes": b"1", "path": "a.png"}
    pq.write_table(pa.table({"image": [image], "mask": [b"2"]}), tmp_path / "a.parquet")
    run(spec_of(tiny, tmp_path / "a.parquet", tmp_path / "other"))
    assert [message.split("'")[1] for message in caplog.messages] == ["mask"]
