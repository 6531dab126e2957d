"""The rows that are read from folders, globs, Parquet files and tar shards."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foveate.cluster.batch.sources.listing import Listing
from foveate.cluster.storage import Location
from tests.support.jobs import input_options, read_input

TREE = ["a.jpg", "b.PNG", "notes.txt", "list.csv", "2024/c.jpg", "2024/x/d.webp", "2025/e.jpg"]


@pytest.fixture
def tree(tmp_path):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def contents(row):
    return [image.content for image in row.images]


def write_shard(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


@pytest.mark.parametrize(
    ("inputs", "expected", "skipped"),
    [
        (["."], "2024/c.jpg 2024/x/d.webp 2025/e.jpg a.jpg b.PNG", 2),
        (["*.jpg"], "a.jpg", 0),
        (["**/*.jpg"], "2024/c.jpg 2025/e.jpg a.jpg", 0),
        (["202[45]/?.jpg"], "2024/c.jpg 2025/e.jpg", 0),
        (["*4"], "2024/c.jpg 2024/x/d.webp", 0),
        (["2024", "2024/x", "a.jpg"], "2024/c.jpg 2024/x/d.webp a.jpg", 0),
    ],
)
def test_folders_and_globs(tree, inputs, expected, skipped):
    listing = Listing(input_options(f"{tree}/{name}" for name in inputs), [])
    assert [path for _, path in listing.paths("images")] == [
        f"{tree}/{n}" for n in expected.split()
    ]
    assert listing.skipped == skipped


def test_the_output_is_no_part_of_the_input(tree):
    files = Listing(input_options([tree]), [Location(str(tree / "2024"))]).paths("images")
    assert [path.rpartition("/")[2] for _, path in files] == ["e.jpg", "a.jpg", "b.PNG"]


def test_a_name_that_looks_like_a_glob_is_first_a_name(tmp_path):
    (tmp_path / "[old]").mkdir()
    (tmp_path / "[old]/a.jpg").touch()
    assert [row.id for row in read_input(tmp_path / "[old]")[0]] == [f"{tmp_path}/[old]/a.jpg"]


def test_braces_in_the_prompt_of_a_folder_are_text(tree):
    rows, _ = read_input(tree, prompt="Fill in {name} and {{id}}.")
    assert [row.prompt for row in rows] == ["Fill in {name} and {{id}}."] * 5


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("*.gif", {}, "No file matches"),
        ("absent", {}, "does not exist"),
        ("notes.*", {}, "holds no images"),
        (".", {"image_columns": ["image"]}, "have no columns"),
        (".", {"prompt": None}, "with --prompt"),
        (".", {"encoding": "cp1252"}, "--encoding is for"),
    ],
)
def test_bad_inputs_are_explained(tree, given, options, message):
    with pytest.raises(ValueError, match=message):
        read_input(f"{tree}/{given}", **options)


def test_a_key_in_a_url_is_refused():
    with pytest.raises(ValueError, match="AWS_ACCESS_KEY_ID") as raised:
        Location.parse("s3://name:secret@bucket/x")
    assert "secret" not in str(raised.value)


def test_parquet_with_bytes_across_row_groups_and_files(tmp_path):
    for number in range(2):
        images = [f"{number}:{row}".encode() for row in range(700)]
        kinds = pa.array(["x", "y"] * 350).dictionary_encode()
        table = pa.table({"bytes": images, "n": range(700), "kind": kinds, "mask": images})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=90)
    rows, kept = read_input(tmp_path)
    places = [(number, row) for number in range(2) for row in range(700)]
    assert [contents(row) for row in rows] == [[f"{n}:{row}".encode()] for n, row in places]
    assert kept["id"].to_pylist() == [f"{tmp_path}/{n}.parquet#{row}" for n, row in places]
    assert kept.column_names == ["id", "n", "kind"]
    assert kept["kind"].to_pylist() == ["x", "y"] * 700


def test_hugging_face_columns(tmp_path):
    cells = [{"bytes": b"one", "path": "1.jpg"}, {"bytes": None, "path": "sub/2.jpg"}, None]
    table = pa.table({"image": cells, "more": [cells[:1] * 2, [], None], "id": [7, 8, 9]})
    pq.write_table(table, file := tmp_path / "data.parquet")
    rows, kept = read_input(file)
    assert (contents(rows[0]), rows[1].images) == ([b"one"], [f"{tmp_path}/sub/2.jpg"])
    assert rows[2].images == []
    assert kept.to_pydict() == {"id": ["7", "8", "9"], "image_path": ["1.jpg", "sub/2.jpg", None]}
    assert contents(read_input(file, image_columns=["more"])[0][0]) == [b"one", b"one"]


def test_parquet_with_paths_and_urls(tmp_path):
    urls = [["a.jpg", "https://example.org/b"], ["/c.jpg"]]
    pq.write_table(pa.table({"images": urls, "n": [1, None]}), file := tmp_path / "data.parquet")
    rows, _ = read_input(file, prompt="Count to {n}.")
    assert [row.images for row in rows] == [[f"{tmp_path}/a.jpg", urls[0][1]], ["/c.jpg"]]
    assert [row.id for row in rows] == ["a.jpg|https://example.org/b", "/c.jpg"]
    assert rows[0].prompt == "Count to 1." and "fill in its n" in str(rows[1].error)


def test_damage_in_parquet_costs_only_the_rows_that_it_touches(tmp_path):
    table = pa.table({"image": [bytes([n]) * 50 for n in range(9)]})
    pq.write_table(table, file := tmp_path / "a.parquet", row_group_size=3, use_dictionary=False)
    content = bytearray(file.read_bytes())
    start = pq.read_metadata(file).row_group(1).column(0).data_page_offset
    content[start : start + 20] = b"\xff" * 20
    file.write_bytes(content)
    (tmp_path / "b.parquet").write_bytes(content[:100])
    rows, _ = read_input(tmp_path)
    assert [n for n, row in enumerate(rows) if row.error] == [3, 4, 5, 9]
    assert contents(rows[6]) == [b"\6" * 50] and rows[9].id == f"{tmp_path}/b.parquet"


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_shards(tmp_path, name):
    members = {"a/007.jpg": b"one", "a/007.txt": b"A cat\n", "a/._007.jpg": b"junk"}
    members |= {"8.left.png": b"left", "8.right.png": b"right", "8.txt": b"Two", "9.txt": b"None"}
    write_shard(tmp_path / name, members)
    (tmp_path / "0.parquet").touch()
    rows, kept = read_input(tmp_path, prompt="Is it {txt}?")
    assert [contents(row) for row in rows] == [[b"one"], [b"left", b"right"], []]
    assert [row.prompt for row in rows] == ["Is it A cat?", "Is it Two?", "Is it None?"]
    assert kept["id"].to_pylist() == [f"{tmp_path / name}#{key}" for key in ("a/007", "8", "9")]
    rows, _ = read_input(tmp_path, image_columns=["right.png", "left.png"], id_columns=["key"])
    assert (rows[1].id, contents(rows[1])) == ("8", [b"right", b"left"])


@pytest.mark.parametrize("length", [3 * 1024, 3 * 1024 + 100, 3 * 1024 + 514])
def test_a_truncated_shard_gives_an_error_row(tmp_path, length):
    write_shard(file := tmp_path / "0.tar", {f"{n}.jpg": b"image" for n in range(6)})
    file.write_bytes(file.read_bytes()[:length])
    rows, _ = read_input(file)
    assert [contents(row) for row in rows[:2]] == [[b"image"]] * 2
    assert rows[-1].id == str(file) and "Cannot read" in str(rows[-1].error)
