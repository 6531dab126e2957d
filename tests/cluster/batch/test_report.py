"""The report's pictures after a job's input has changed, in headless Chromium."""

import io
import os
import shutil
import tarfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from foveate.cli.report import report
from tests.support.browser import chromium
from tests.support.jobs import run_in_process, spec_of, write_manifest
from tests.support.pictures import encoded

# Each picture is known by its width. All the files have the same length.
A, B, C = 41, 42, 43
BMP = {width: encoded(Image.new("RGB", (width, 30)), "BMP").ljust(5000) for width in (A, B, C)}
WIDTHS = "all => all.map(row => [...row.querySelectorAll('img')].map(item => item.naturalWidth))"


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture(params=["with digests", "without, as the first release wrote it"])
def has_digests(request):
    return request.param == "with digests"


@pytest.fixture
def answer(tiny, has_digests, tmp_path):
    """Runs a job in this process, without Ray."""

    def run(*inputs):
        run_in_process(spec_of(tiny, [*inputs], tmp_path / "out", sampling={"max_tokens": 1}))
        for part in [] if has_digests else (tmp_path / "out").glob("part-*"):
            pq.write_table(pq.read_table(part).replace_schema_metadata(), part)
        time.sleep(0.02)  # file times are coarser than the clock

    return run


@pytest.fixture
def shown(page, tmp_path):
    """The widths of each row's pictures, in the order of the ids."""

    def widths():
        report(str(tmp_path / "out"), None, 200)
        page.goto((tmp_path / "out/_report.html").as_uri())
        return page.eval_on_selector_all("article", WIDTHS)

    return widths


def write_parquet(path, widths, **columns):
    table = pa.table({"image": [BMP[width] for width in widths], **columns})
    pq.write_table(table, path, compression="none", write_statistics=False)


def write_numbered(folder, widths):
    write_parquet(folder / "rows.parquet", widths)


def write_with_ids(folder, widths):
    write_parquet(folder / "rows.parquet", widths, id=range(len(widths)))


def write_shard(folder, widths):
    with tarfile.open(folder / "rows.tar", "w") as archive:
        for number, width in enumerate(widths):
            member = tarfile.TarInfo(f"{number}.bmp")
            member.size = len(BMP[width])
            archive.addfile(member, io.BytesIO(BMP[width]))


def write_files(folder, widths):
    for number, width in enumerate(widths):
        (folder / f"{number}.bmp").write_bytes(BMP[width])


@pytest.mark.parametrize("write", [write_numbered, write_with_ids, write_shard, write_files])
def test_an_edited_input_gives_the_right_picture_or_none(
    write, answer, shown, page, has_digests, tmp_path
):
    (folder := tmp_path / "in").mkdir()
    write(folder, [A, B, C])
    answer(folder)
    assert shown() == [[A], [B], [C]]
    write(folder, [B, A, C])
    assert shown() == [[], [], [C] if has_digests else []]
    assert "the input has changed" in page.locator("article").first.inner_text()


def test_an_input_that_is_replaced_by_an_older_file(answer, shown, has_digests, tmp_path):
    write_parquet(file := tmp_path / "rows.parquet", [A, B])
    answer(file)
    write_parquet(file, [C, B, A])
    os.utime(file, (1, 1))
    assert shown() == [[], [B] if has_digests else []]


def test_an_edited_manifest_keeps_its_unchanged_rows(answer, shown, has_digests, tmp_path):
    write_files(tmp_path, [A, B, C])
    rows = [("x", "0.bmp"), ("y", "1.bmp"), ("z", "2.bmp")]
    answer(write_manifest(tmp_path / "list.csv", ["id", "image"], rows))
    rows = [("z", "2.bmp"), ("x", "1.bmp"), ("y", "1.bmp"), ("y", "0.bmp")]
    write_manifest(tmp_path / "list.csv", ["id", "image"], rows)
    assert shown() == [[], [B] if has_digests else [], [C]]


@pytest.mark.parametrize("has_digests", [True])
def test_a_changed_image_behind_a_url(answer, shown, web, tmp_path):
    web.files.update({"a.bmp": BMP[A], "b.bmp": BMP[B]})
    urls = [(f"{web.url}/a.bmp",), (f"{web.url}/b.bmp",)]
    answer(write_manifest(tmp_path / "list.csv", ["image"], urls))
    web.files["a.bmp"] = BMP[C]
    assert shown() == [[], [B]]


@pytest.mark.parametrize("write", [write_files, write_numbered])
def test_one_of_two_inputs_is_gone(write, answer, shown, page, tmp_path):
    for name, widths in [("first", [A]), ("second", [B, C])]:
        (tmp_path / name).mkdir()
        write(tmp_path / name, widths)
    answer(tmp_path / "first", tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    assert shown() == [[], [B], [C]]
    assert "not found" in page.locator("article").first.inner_text()


def test_one_manifest_of_a_folder_is_spoilt(answer, shown, tmp_path):
    write_files(tmp_path, [A, B])
    (lists := tmp_path / "lists").mkdir()
    for number in range(2):
        write_manifest(lists / f"{number}.csv", ["image"], [(f"../{number}.bmp",)])
    answer(lists)
    (lists / "0.csv").write_text("other\ncolumn\n")
    assert shown() == [[], [B]]
