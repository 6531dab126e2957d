"""A page is a row: in a job, in `foveate convert` and in a user's own pipeline."""

import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pypdfium2
import pytest
import ray

from foveate import LLMImagePredictor, ResumableSink, split_pages
from foveate.cluster.batch.export import documents
from foveate.cluster.batch.export.report import render
from foveate.cluster.batch.planning import anti_join
from foveate.cluster.batch.tasks import Tasks
from foveate.cluster.data.pages import split_table
from foveate.cluster.storage import Location
from foveate.processors.media.pages import PageRanges
from foveate.processors.media.sources import ImageLimits
from tests.cluster.batch.conftest import IMAGES
from tests.compatibility.surface import run_command
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.recipes import SHARED, needs_shared
from tests.support.jobs import (
    PROMPT,
    column_by_id,
    read_input,
    run,
    run_in_process,
    spec_of,
    write_manifest,
)

FOUR_TOKENS = {"max_tokens": 4, "ignore_eos": True}


def save(file, count):
    first, *others = [image.copy() for image in IMAGES.values()][:count]
    file.parent.mkdir(parents=True, exist_ok=True)
    first.save(file, save_all=True, append_images=others)
    return file


@pytest.fixture
def papers(tmp_path):
    for name, count in {"a.pdf": 3, "sub/b.tiff": 2, "c.tif": 1, "d.png": 1}.items():
        save(tmp_path / "in" / name, count)
    (tmp_path / "in/e.pdf").write_bytes((tmp_path / "in/a.pdf").read_bytes()[:200])
    return tmp_path / "in"


@pytest.fixture(scope="module")
def text_of(tiny_reference):
    def text(file, number):
        image = pypdfium2.PdfDocument(file)[number - 1].render(scale=1).to_pil().convert("RGB")
        tokens = tiny_reference.answer(Case(PROMPT, [image]), 4).token_ids
        return tiny_reference.processor.decode(tokens, skip_special_tokens=True)

    return text


def test_each_page_is_a_row(tiny, papers, texts, text_of, tmp_path):
    job = run_in_process(spec_of(tiny, papers, out := tmp_path / "out", None, FOUR_TOKENS, dpi=72))
    table = pq.read_table(out)
    assert table.column_names[:4] == ["id", "document", "page", "pages"]
    got = {
        row["id"].removeprefix(f"{papers}/"): (row["page"], row["pages"], row["generated_text"])
        for row in table.to_pylist()
    }
    assert got == {
        **{f"a.pdf#page={n}": (n, 3, text_of(papers / "a.pdf", n)) for n in (1, 2, 3)},
        **{f"sub/b.tiff#page={n}": (n, 2, texts[f"{n - 1}.png"]) for n in (1, 2)},
        "c.tif": (1, 1, texts["0.png"]),
        "d.png": (1, 1, texts["0.png"]),
        "e.pdf": (None, None, None),
    }
    assert column_by_id(out, "document")[f"{papers}/a.pdf#page=2"] == f"{papers}/a.pdf"
    assert "damaged or cut off" in job.total.error_lines()[0]
    assert render(Location(str(out)), 20, None).count("<img ") == 7
    moved = papers.rename(tmp_path / "moved")
    assert run_in_process(spec_of(tiny, moved, out, None, FOUR_TOKENS, dpi=72)).asked == []
    with pytest.raises(ValueError, match="dpi was 72"):
        run(spec_of(tiny, moved, out, None, FOUR_TOKENS))


def test_a_job_resumes_by_page_and_retries_a_mended_document(tiny, papers, tmp_path, monkeypatch):
    monkeypatch.setattr(anti_join, "ROWS_PER_PARTITION", 50)
    spec = partial(spec_of, tiny, papers, tmp_path / "out")
    run(spec(pages="1,3"))
    assert run(spec()).asked == [f"{papers}/{name}#page=2" for name in ("a.pdf", "sub/b.tiff")]
    save(papers / "e.pdf", 2)
    job = run(spec(retry_errors=True))
    assert (len(job.asked), job.total.rows, job.total.errors) == (2, 9, 0)


def test_a_job_that_began_without_pages_goes_on_without(tiny, folder, tmp_path):
    run(spec_of(tiny, folder, out := tmp_path / "out", limit=2))
    record = json.loads((out / "_foveate.json").read_text())
    del record["has_pages"]  # as in the first release
    (out / "_foveate.json").write_text(json.dumps(record))
    save(folder / "a.pdf", 2)
    job = run(spec_of(tiny, folder, out))
    assert (len(job.asked), job.plan.source.skipped_files) == (5, 1)
    with pytest.raises(ValueError, match="began without pages"):
        run(spec_of(tiny, folder, out, pages="1"))


def test_a_document_at_a_url_is_not_downloaded_for_each_page(tiny, web, text_of, tmp_path):
    web.files["a.pdf"] = save(tmp_path / "a.pdf", 5).read_bytes()
    rows = [("x", f"{web.url}/a.pdf?key=1"), ("y", f"{web.url}/absent.pdf")]
    manifest = write_manifest(tmp_path / "list.csv", ["id", "url"], rows)
    run_in_process(spec_of(tiny, manifest, tmp_path / "out", None, FOUR_TOKENS, dpi=72))
    expected = {f"x#page={n}": text_of(tmp_path / "a.pdf", n) for n in range(1, 6)} | {"y": None}
    assert column_by_id(tmp_path / "out", "generated_text") == expected
    assert web.hits["/a.pdf?key=1"] == 2  # to count the pages, and to render them
    assert read_input(manifest)[1].column_names == ["id", "url", "document", "page", "pages"]


def test_a_manifest_beside_a_pdf_is_still_the_input(tmp_path):
    save(tmp_path / "README.pdf", 1)
    write_manifest(tmp_path / "list.csv", ["image"], [("a.png",)])
    assert [row.id for row in read_input(tmp_path)[0]] == ["a.png"]
    assert len(read_input(tmp_path, prefers_documents=True)[1]["page"]) == 1


@needs_shared
def test_real_pdfs_give_their_pages_or_a_cause():
    rows, kept = read_input(SHARED.parent / "pdfs")
    for row, own in zip(rows, kept.to_pylist(), strict=True):
        if "password" in row.id:
            assert "encrypted" in str(row.error)
        else:
            assert not row.error and own["pages"] == len(pypdfium2.PdfDocument(own["document"]))


def test_one_markdown_file_for_each_document(tiny, papers, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_PARTS_PER_TASK", 1)
    save(papers / "d.pdf", 1)
    out = Location(str(tmp_path / "out"))
    pages = documents.pages_folder(out)
    run(spec_of(tiny, papers, pages.path, pages="3"), text="Third")
    run(spec_of(tiny, papers, pages.path), lambda row_id: row_id.endswith("a.pdf#page=2"), "First")
    assert documents.write_documents(Tasks(), pages, out) == 6
    files = {str(f.relative_to(out.path)): f.read_text() for f in tmp_path.glob("out/**/*.md")}
    assert files.keys() == {"a.md", "sub/b.md", "c.md", "d.pdf.md", "d.png.md", "e.md"}
    first, failed, third = files["a.md"].strip().split("\n\n")
    assert (first, third) == ("First", "Third") and "Page 2 failed" in failed
    assert "This document failed" in files["e.md"]
    with pytest.raises(ValueError, match="holds other files"):
        documents.pages_folder(Location(str(papers)))


def test_an_id_cannot_lead_out_of_the_output_folder(tiny, tmp_path):
    save(tmp_path / "a.pdf", 1)
    manifest = write_manifest(
        tmp_path / "a.csv", ["id", "pdf"], [("../../x", "a.pdf"), ("/x", "a.pdf")]
    )
    out = Location(str(tmp_path / "deep/out"))
    run(spec_of(tiny, manifest, documents.pages_folder(out).path))
    documents.write_documents(Tasks(), documents.pages_folder(out), out)
    assert sorted(tmp_path.glob("**/*.md")) == [tmp_path / f"deep/out/{n}.md" for n in ("x", "x_")]


def test_the_convert_command(cpu_node, tiny, text_of, tmp_path):
    file = save(tmp_path / "in/a.pdf", 2)
    flags = ["--model", tiny, "--prompt", PROMPT, "--max-tokens", 4, "--ignore-eos", "--dpi", 72]
    status, printed = run_command(
        "convert", file.parent, tmp_path / "out", *flags, "--address", cpu_node.address
    )
    assert status == 0 and "Wrote 1 Markdown file" in printed, printed
    expected = {f"{file}#page={n}": text_of(file, n) for n in (1, 2)}
    assert column_by_id(tmp_path / "out/_pages", "generated_text") == expected
    assert "Page 2 is incomplete" in (tmp_path / "out/a.md").read_text()


def test_the_predictor_answers_pages(tiny, papers, text_of):
    paths = [f"{papers}/a.pdf", f"{papers}/e.pdf"]
    table = split_table(
        None, None, PageRanges.parse("2-"), ImageLimits(), pa.table({"path": paths})
    )
    assert table["page_id"].to_pylist() == [f"{paths[0]}#page=2", f"{paths[0]}#page=3", paths[1]]
    options = {"prompt": PROMPT, "sampling_params": FOUR_TOKENS}
    *good, bad = LLMImagePredictor(str(tiny), page_column="page", dpi=72, **options)(
        table
    ).to_pylist()
    assert [row["generated_text"] for row in good] == [text_of(paths[0], n) for n in (2, 3)]
    assert "damaged or cut off" in bad["error"]
    with pytest.raises(ValueError, match="whole document"):
        LLMImagePredictor(str(tiny), **options)(table)


@pytest.mark.slow
def test_a_users_pipeline_resumes_by_page(cpu_node, tiny, papers, text_of, tmp_path):
    file = str(papers / "a.pdf")
    options = {"model": str(tiny), "prompt": PROMPT, "sampling_params": FOUR_TOKENS, "dpi": 72}
    with cpu_node.job():
        for pages in ("2", None):
            with ResumableSink(tmp_path / "out", "page_id") as sink:
                rows = sink.skip_finished(
                    split_pages(ray.data.from_items([{"path": file}]), pages=pages)
                )
                LLMImagePredictor.apply(
                    rows, page_column="page", preprocessors=1, **options
                ).write_datasink(sink)
    texts = pq.read_table(tmp_path / "out").sort_by("page")["generated_text"].to_pylist()
    assert texts == [text_of(file, n) for n in (1, 2, 3)]


def convert(model, given, tmp_path, **flags):
    out = Location(str(tmp_path / "out"))
    pages = documents.pages_folder(out)
    run(spec_of(model, given, pages.path, has_pages=True, **flags))
    documents.write_documents(Tasks(), pages, out)
    return {file.name: file.read_text() for file in tmp_path.glob("out/*.md")}


def test_every_document_gets_its_own_file_and_old_files_go(tiny, tmp_path):
    for name in ("s.pdf", "s.tif", "s.pdf.png"):
        save(tmp_path / "in" / name, 1)
    assert len(convert(tiny, tmp_path / "in", tmp_path)) == 3
    save(tmp_path / "a.pdf", 3).rename(tmp_path / "2301.00001")
    (tmp_path / "login.pdf").write_text("<html>")
    manifest = write_manifest(tmp_path / "a.csv", ["pdf"], [("2301.00001",), ("login.pdf",)])
    files = convert(tiny, manifest, tmp_path, overwrite=True, pages="2")
    assert files.keys() == {"2301.00001.md", "login.md"}
    assert column_by_id(tmp_path / "out/_pages", "pages")["2301.00001#page=2"] == 3


def test_a_document_that_changes_between_runs(tiny, tmp_path):
    save(tmp_path / "in/b.pdf", 1)
    file = save(tmp_path / "in/a.pdf", 3)
    convert(tiny, file.parent, tmp_path, pages="1-2")
    file.write_bytes(b"")
    assert "This document failed" in convert(tiny, file.parent, tmp_path)["a.md"]
    save(file, 1)
    with pytest.raises(ValueError, match="number of pages"):
        convert(tiny, file.parent, tmp_path)


def test_a_users_own_document_column(tmp_path):
    pq.write_table(pa.table({"image": [b"1"], "document": [7]}), tmp_path / "1.parquet")
    (tmp_path / "2.parquet").write_text("damaged")
    assert read_input(tmp_path)[1]["document"].to_pylist() == [7, None]
    row = {"messages": [{"role": "user", "content": "Hi"}], "document": "absent.pdf"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (only,), kept = read_input(tmp_path / "a.jsonl", prompt=None)
    assert not (only.images or only.error) and kept["document"].to_pylist() == ["absent.pdf"]
