"""A manifest's cells and lines have limits, which leave room for photos in base64."""

import base64
import gzip
import io
import json
import random
import tarfile
import tracemalloc

import pytest

from tests.support.jobs import open_source, read_input

CELL_LIMIT = 2**26  # as in docs/batch.md


def data_url(size):
    return "data:image/jpeg;base64," + base64.b64encode(random.randbytes(size)).decode()


def write_packed(path, start, repeated, length):
    """A small file that unpacks to `start` and then `length` characters."""
    block = gzip.compress((repeated * (2**20 // len(repeated))).encode())
    path.write_bytes(gzip.compress(start.encode()) + block * (length // 2**20))
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_large_photo_fits_in_a_cell(tmp_path, name):
    url = data_url(25 * 10**6)
    is_csv = name.endswith(".csv")
    (tmp_path / name).write_text(f'image\n"{url}"\n' if is_csv else json.dumps({"image": url}))
    (row,), _ = read_input(tmp_path / name)
    assert row.images == [url]


def test_an_unclosed_quote_stops_at_the_cell_limit(tmp_path):
    start = 'image,note\na.jpg,fine\nb.jpg,"open\n'
    file = write_packed(tmp_path / "a.csv.gz", start, f"c.jpg,{'x' * 1017}\n", CELL_LIMIT + 2**20)
    with pytest.raises(ValueError, match=f"line 3, has a cell of over {CELL_LIMIT:,}"):
        read_input(file)


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv.gz", "image\n"), ("a.jsonl.gz", '{"image": "a.jpg"}\n')]
)
def test_an_endless_line_is_not_read_whole(tmp_path, name, start):
    file = write_packed(tmp_path / name, start, "x", 3 * CELL_LIMIT)
    with pytest.raises(ValueError, match=f"line 2, has over {2 * CELL_LIMIT:,} characters"):
        read_input(file)


def test_a_huge_text_file_in_a_shard_is_not_read(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, size in {"1.jpg": 1, "1.txt": CELL_LIMIT + 1}.items():
            member = tarfile.TarInfo(name)
            member.size = size
            archive.addfile(member, io.BytesIO(bytes(size)))
    with pytest.raises(ValueError, match=r"1\.txt in .*a\.tar has over"):
        read_input(tmp_path / "a.tar")


def test_damaged_compression_is_named(tmp_path):
    (file := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"image\n")[:10] + b"\xff" * 20)
    with pytest.raises(ValueError, match="is damaged"):
        read_input(file)


def test_rows_with_inline_photos_are_not_all_held_at_once(tmp_path):
    url = data_url(2 * 10**6)
    (file := tmp_path / "a.csv").write_text(
        "id,image\n" + "".join(f'{n},"{url}"\n' for n in range(40))
    )
    tracemalloc.start()
    try:
        source = open_source(file)
        assert sum(map(len, source.reader.tables(next(source.units())))) == 40
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size
