"""Untidy CSV and JSON Lines files give the clean file's rows, or an error with the cause."""

import gzip

import pyarrow as pa
import pytest

from tests.support.jobs import read_input

CSV = 'id,image,question\n007,a.jpg,"Is it 1,5 €; or not?"\n1.10,sub/é b.jpg,"Two\nlines"\n'
JSONL = (
    '{"id": "007", "image": "a.jpg", "question": "Is it 1,5 €; or not?"}\n'
    '{"id": 1.10, "image": "sub/é b.jpg", "question": "Two\\nlines"}\n'
)


def delimited(mark):
    return CSV.replace(",", mark).replace(f"1{mark}5", "1,5")


SAME = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "unicode.txt": delimited("\t").encode("utf-16"),
    "semicolons.csv": ("sep=;\n" + delimited(";")).encode(),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "header.csv": CSV.replace("id,image,question", " ID , Image,QUESTION ").encode(),
    "empty-rows.csv": ("\n" + CSV.replace("\n1.10", "\n\n,,\n1.10") + ",,\n\n").encode(),
    "title.csv": ("Images,,\nExported by us, in May\n\n" + CSV).encode(),
    "spaces.csv": delimited(", ").encode(),
    "padded.csv": CSV.replace('"\n', '",,\n').replace("question", "question,,").encode(),
    "index.csv": ("," + CSV.replace("\n007", "\n0,007").replace("\n1.10", "\n1,1.10")).encode(),
    "joined.csv": CSV.replace("\n1.10", "\nid,image,question\n1.10").encode(),
    "packed.csv.gz": gzip.compress(CSV.encode("utf-8-sig")),
    "clean.jsonl": JSONL.encode(),
    "bom-crlf.jsonl": JSONL.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "wide.json": JSONL.encode("utf-16"),
    "array.json": ("\n[" + JSONL.replace("}\n{", "},\n{") + "]").encode("utf-8-sig"),
    "keys.jsonl": JSONL.replace('"image": "a', '"Image ": "a').encode(),
}
REFUSED = {
    "windows.csv": (CSV.encode("cp1252"), "--encoding cp1252"),
    "no-mark.csv": (CSV.replace("€", "").replace("é", "").encode("utf-16-le"), "not text in"),
    "no-header.csv": (CSV.partition("\n")[2].encode(), "needs a header"),
    "long.csv": (b"id,image,question\n1,a.jpg,Red, or blue?\n", "line 2, has 4 cells"),
    "footer.csv": ((CSV + "Total: 2\n").encode(), "line 5, has 1 cells"),
    "quote.csv": (b'id,image,question\n1,a.jpg,"Why?\n2,b.jpg,How?\n', "line 2, do not pair"),
    "twice.csv": (b"id,image,Image,question\n", "two columns named 'image'"),
    "no-id.csv": (b"id,image,question\n,a.jpg,Why?\n", "line 2, has no id"),
    "misnamed.csv": (CSV.replace("question", "questions").encode(), "Did you mean 'questions'"),
    "empty.csv": (b"\n", "is empty"),
    "array.jsonl": (b'[{"image": "a.jpg"}]', "Name a JSON array .json"),
    "numbers.json": (b"[1]", "item 1, is not a JSON object"),
    "comma.json": (b'[\n{"image": "a.jpg"},\n]', "not valid JSON .*line 3"),
    "cut.jsonl": (JSONL.encode()[:-9], "line 2, is not valid JSON"),
    "surrogate.jsonl": (b'{"image": "\\ud800"}', "line 1, is not valid JSON"),
}


def assert_clean(file, **options):
    rows, kept = read_input(file, prompt="Q: {question}", **options)
    assert [(row.id, row.images, row.prompt, row.error) for row in rows] == [
        ("007", [f"{file.parent}/a.jpg"], "Q: Is it 1,5 €; or not?", None),
        ("1.10", [f"{file.parent}/sub/é b.jpg"], "Q: Two\nlines", None),
    ]
    assert kept.column_names == ["id", "image", "question"]


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert_clean(tmp_path / name)


@pytest.mark.parametrize("name", REFUSED)
def test_a_message_with_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_input(tmp_path / name, prompt="Q: {question}")


def test_a_named_encoding(tmp_path):
    (file := tmp_path / "a.csv").write_bytes(CSV.encode("cp1252"))
    assert_clean(file, encoding="cp1252")


def test_several_images_a_row_and_paths_from_windows(tmp_path):
    (file := tmp_path / "a.csv").write_text(
        'Left Side,right,prompt\n"[""a.jpg"", ""b.jpg""]",x\\c.jpg,Why?\n,d.jpg,\n'
    )
    rows, kept = read_input(file, image_columns=["left_side", "right"], prompt=None)
    assert [[path.removeprefix(f"{tmp_path}/") for path in row.images] for row in rows] == [
        ["a.jpg", "b.jpg", "x/c.jpg"],
        ["d.jpg"],
    ]
    assert rows[0].prompt == "Why?" and "prompt is empty" in str(rows[1].error)
    assert kept.column_names == ["id", "left_side", "right", "prompt"]


def test_input_columns_that_clash_with_output_columns_are_renamed(tmp_path, caplog):
    (file := tmp_path / "a.csv").write_text("sku,id,path,error\n01,x,a.jpg,none\n")
    prompt = 'Is {error} in {sku}, as {"a": 1} or {{sku}}?'
    rows, kept = read_input(file, id_columns=["sku", "path"], prompt=prompt)
    assert kept.to_pylist() == [
        {"id": "01|a.jpg", "sku": "01", "input_id": "x", "path": "a.jpg", "input_error": "none"}
    ]
    assert rows[0].prompt == 'Is none in 01, as {"a": 1} or {sku}?'
    assert "kept as input_error" in caplog.text


def test_a_key_that_appears_late_has_one_type(tmp_path):
    lines = [f'{{"image": "{n}.jpg", "n": 1, "mixed": 1}}' for n in range(600)]
    lines += ['{"image": "z.jpg", "n": 0.5, "mixed": {"a": 1}, "late": true, "tags": ["a"]}']
    (file := tmp_path / "a.jsonl").write_text("\n".join(lines))
    _, kept = read_input(file)
    types = [pa.string(), pa.string(), pa.float64(), pa.string(), pa.bool_(), pa.list_(pa.string())]
    assert kept.schema.types == types
    assert kept["mixed"].to_pylist()[-2:] == ["1", '{"a": 1}']
