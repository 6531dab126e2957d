"""An input that has moved resumes, and another input with the same names is refused."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate.cluster.batch.export.report import render
from foveate.cluster.storage import Location
from tests.cluster.batch.test_inputs import write_shard
from tests.support.jobs import column_by_id, run_in_process, spec_of, write_manifest


def write_files(folder, images):
    for number, content in enumerate(images):
        (folder / f"{number}.png").write_bytes(content)
    return folder


def write_list(folder, images):
    write_files(folder, images)
    return write_manifest(folder / "metadata.csv", ["file_name"], [(f"{n}.png",) for n in range(3)])


def write_list_with_ids(folder, images):
    write_files(folder, images)
    return write_manifest(folder / "a.csv", ["id", "image"], [(n, f"{n}.png") for n in range(3)])


def write_tar(folder, images):
    write_shard(folder / "a.tar", {f"{n}.png": content for n, content in enumerate(images)})
    return folder / "*.tar"


def write_parquet(folder, images):
    pq.write_table(pa.table({"image": images}), folder / "a.parquet")
    return folder / "a.parquet"


@pytest.fixture(params=[write_files, write_list, write_list_with_ids, write_tar, write_parquet])
def write(request, tmp_path, files):
    def write(name, first=0):
        (tmp_path / name).mkdir()
        return request.param(tmp_path / name, [*files.values()][first : first + 3])

    return write


@pytest.fixture(params=["today", "first release"])
def begin(request, job, tmp_path):
    def begin(given):
        job(given, limit=1)
        if request.param == "first release":
            record = json.loads((file := tmp_path / "out/_foveate.json").read_text())
            file.write_text(json.dumps({k: v for k, v in record.items() if k != "id_roots"}))
            part = tmp_path / "out/part-000000.parquet"
            pq.write_table(pq.read_table(part).replace_schema_metadata(), part)

    return begin


@pytest.fixture
def job(tiny, tmp_path):
    def job(given, **flags):
        return run_in_process(
            spec_of(tiny, given, tmp_path / "out", None, {"max_tokens": 1}, **flags)
        )

    return job


def test_a_moved_input_resumes(write, begin, job, tmp_path):
    begin(write("first"))
    shutil.rmtree(tmp_path / "first")
    assert job(write("second"), limit=2).written.rows == 1
    assert job(write("third")).written.rows == 1  # a copy
    errors = column_by_id(tmp_path / "out", "error")
    assert [*errors.values()] == [None] * 3
    assert not any("second" in one or "third" in one for one in errors)
    assert render(Location(str(tmp_path / "out")), 5, None).count("<img ") >= 2


def test_other_images_under_the_same_names_are_refused(write, begin, job):
    begin(write("train"))
    with pytest.raises(ValueError, match=r"another job: .*(another image|has changed)"):
        job(write("test", first=3))


def test_a_link_that_points_at_other_images_is_refused(write, job, tmp_path):
    (link := tmp_path / "current").symlink_to("train")
    job(link / (name := write("train").relative_to(tmp_path / "train")))
    write("test", first=3)
    link.unlink()
    link.symlink_to("test")
    with pytest.raises(ValueError, match="another job"):
        job(link / name)


@pytest.mark.parametrize("write", [write_files], indirect=True)
def test_one_of_two_inputs_moves_or_is_replaced(write, job):
    stays = write("a")
    job([stays, write("b")])
    assert job([stays, write("moved")]).asked == []
    other = write("other", first=3)
    assert job([stays, other]).asked == [f"{other}/{n}.png" for n in range(3)]


@pytest.mark.parametrize("write", [write_files], indirect=True)
def test_a_moved_row_of_several_images(write, job, tmp_path):
    rows = [{"file_names": ["0.png", "1.png"]}, {"file_names": ["2.png"]}]
    (write("a") / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job(tmp_path / "a")
    assert job((tmp_path / "a").rename(tmp_path / "b")).asked == []
