"""Data sets as Hugging Face, LLaVA, ShareGPT, WebDataset, Spark and macOS leave them."""

import json
import os
import tarfile

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from tests.cluster.batch.conftest import IMAGES
from tests.cluster.batch.test_inputs import contents, write_shard
from tests.support.jobs import (
    PROMPT,
    column_by_id,
    open_source,
    read_input,
    run,
    run_in_process,
    spec_of,
)

FOUR_TOKENS = {"max_tokens": 4, "ignore_eos": True}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"image")


def test_the_attribute_files_of_macos_are_skipped(tmp_path):
    touch(tmp_path, "a.jpg", "._a.jpg", "__MACOSX/x/._b.jpg", "_c.jpg")
    assert [row.id for row in read_input(tmp_path)[0]] == [
        f"{tmp_path}/{n}.jpg" for n in ("_c", "a")
    ]
    assert open_source(tmp_path).skipped_files == 2


def test_partitioned_parquet_reads_as_in_pyarrow(tmp_path):
    labels = ["cat", "a/b c", None]
    table = pa.table(
        {"image": [b"1", b"2", b"3"], "n": [0, 1, 2], "label": labels, "year": [7] * 3}
    )
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "year"])
    (tmp_path / "_temporary").mkdir()
    pq.write_table(table.select(["image", "n"]), tmp_path / "_temporary/0.parquet")
    rows, kept = read_input(tmp_path, prompt="Is it {label}?")
    expected = ds.dataset(tmp_path, partitioning="hive").to_table().drop_columns("image")
    assert kept.drop_columns("id").sort_by("n") == expected.sort_by("n")
    assert "Is it a/b c?" in [row.prompt for row in rows]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_folder_from_save_to_disk(tmp_path, new_writer):
    cells = [{"bytes": f"image {n}".encode(), "path": f"{n}.png"} for n in range(5)]
    label = pa.array(list("abcde"))
    table = pa.table(
        {"image": cells, "label": label.cast(pa.string_view()), "kind": label.dictionary_encode()}
    )
    (tmp_path / "train").mkdir()
    for name in ("data-00000-of-00001.arrow", "cache-1c80317fa3b1799d.arrow"):
        with new_writer(tmp_path / "train" / name, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    touch(tmp_path, "dataset_dict.json", "train/state.json", "train/dataset_info.json")
    rows, kept = read_input(tmp_path)
    assert [contents(row) for row in rows] == [[cell["bytes"]] for cell in cells]
    assert kept["id"][4].as_py() == f"{tmp_path}/train/data-00000-of-00001.arrow#4"
    assert kept.drop_columns("id").to_pylist()[3] == {
        "label": "d",
        "kind": "d",
        "image_path": "3.png",
    }
    source = open_source(tmp_path)
    (table,) = source.reader.tables(unit := next(source.units()))
    assert [contents(row) for row in source.reader.rows(unit, table.take([4]))] == [[b"image 4"]]


@pytest.mark.parametrize("name", ["data/train-0.parquet", "shard-000.tar"])
def test_a_data_set_with_a_stray_picture_is_ambiguous(tmp_path, name):
    touch(tmp_path, "banner.png", name)
    if name.endswith("tar"):
        write_shard(tmp_path / name, {"0.jpg": b"one"})
    else:
        pq.write_table(pa.table({"image": [b"one"]}), tmp_path / name)
    with pytest.raises(ValueError, match="is ambiguous") as raised:
        read_input(tmp_path)
    data_set, pictures = str(raised.value).split("'")[1::2]
    assert contents(read_input(data_set)[0][0]) == [b"one"]
    assert read_input(pictures)[0][0].images == [f"{tmp_path}/banner.png"]


def test_other_tables_beside_image_files_are_skipped(tmp_path):
    touch(tmp_path, "a.png", "May-2012.tar", "broken.parquet")
    pq.write_table(pa.table({"path": ["a.png"]}), tmp_path / "a.parquet")
    (tmp_path / "metadata.csv").write_text("camera,lens\nx,y\n")
    assert read_input(tmp_path)[1].to_pylist() == [{"id": f"{tmp_path}/a.png"}]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_image_folders_with_metadata(tmp_path, ending):
    touch(tmp_path, "train/1.png", "train/sub/2.png", "train/unnamed.png", "test/1.png", "top.png")
    for split, names in {"train": ["1.png", "./sub/2.png"], "test": ["1.png"]}.items():
        rows = [{"file_name": name, "text": f"{split} {name}"} for name in names]
        file = tmp_path / split / f"metadata.{ending}"
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), file)
        elif ending == "csv":
            file.write_text("file_name,text\n" + "\n".join(",".join(r.values()) for r in rows))
        else:
            file.write_text("\n".join(map(json.dumps, rows)))
    rows, kept = read_input(tmp_path, prompt="Is it {text}?")
    assert {row.id.removeprefix(f"{tmp_path}/"): row.prompt for row in rows} == {
        "train/1.png": "Is it train 1.png?",
        "train/sub/2.png": "Is it train ./sub/2.png?",
        "test/1.png": "Is it test 1.png?",
        "train/unnamed.png": "",
        "top.png": "",
    }
    assert [row.images for row in rows] == [[one] for one in kept["id"].to_pylist()]
    assert kept.column_names == ["id", "file_name", "text"]
    assert open_source(tmp_path).skipped_files == 0


def test_a_job_that_began_without_the_metadata_goes_on_without(tiny, tmp_path):
    touch(tmp_path, "in/1.png", "in/2.png")
    run(spec_of(tiny, tmp_path / "in", out := tmp_path / "out", limit=1))
    record = json.loads((out / "_foveate.json").read_text())
    del record["detects_data_sets"]  # as in the first release
    (out / "_foveate.json").write_text(json.dumps(record))
    (tmp_path / "in/metadata.csv").write_text("file_name,text\n1.png,a\n2.png,b\n")
    assert run(spec_of(tiny, tmp_path / "in", out)).asked == [f"{tmp_path}/in/2.png"]
    assert run(spec_of(tiny, tmp_path / "in", out)).asked == []


def test_links_in_shards_and_braces_in_their_names(tmp_path):
    touch(tmp_path, "d/0.jpg")
    (tmp_path / "d/0.txt").write_text("A cat")
    os.link(tmp_path / "d/0.jpg", tmp_path / "d/1.jpg")
    os.link(tmp_path / "d/0.txt", tmp_path / "d/1.txt")
    (tmp_path / "d/2.jpg").symlink_to("0.jpg")
    for number in (8, 9, 10, 11):
        with tarfile.open(tmp_path / f"s-{number:03}.tar", "w") as archive:
            archive.add(tmp_path / "d", "d")
            assert archive.getmember("d/1.jpg").islnk()
    rows, kept = read_input(f"{tmp_path}/s-{{008..010}}.tar")
    assert [contents(row) for row in rows] == [[b"image"]] * 9
    assert kept["txt"].to_pylist() == ["A cat", "A cat", None] * 3
    assert len(read_input(f"{tmp_path}/s-{{008,011}}.tar")[0]) == 6
    with pytest.raises(ValueError, match=r"s-012\.tar does not exist"):
        read_input(f"{tmp_path}/s-{{011..012}}.tar")


def reference_text(reference, messages, images):
    prompt = reference.processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = reference.processor(text=prompt, images=images or None, return_tensors="pt")
    (tokens,) = reference.model.generate(
        **inputs, do_sample=False, max_new_tokens=4, eos_token_id=None
    )
    length = inputs["input_ids"].shape[1]
    return length, reference.processor.decode(tokens[length:], skip_special_tokens=True)


def turn(role, *parts):
    content = [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]
    return {"role": role, "content": content}


def answers(folder):
    lengths, texts = (column_by_id(folder, name) for name in ("prompt_tokens", "generated_text"))
    return {row_id: (lengths[row_id], texts[row_id]) for row_id in texts}


def test_a_llava_file(tiny, tiny_reference, folder, tmp_path):
    def said(*texts):
        return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]

    items = [
        {"id": "007", "image": "0.png", "conversations": said(f"<image>\n{PROMPT}", "A cat.")},
        {"id": 8, "image": "1.png", "conversations": said("Look\n<image>", "Yes.", "Why?", "So.")},
        {"id": "text", "conversations": said("Hello", "Hi.")},
        {"id": "lost", "conversations": said("<image>\nHello")},
    ]
    (file := tmp_path / "llava.json").write_text(json.dumps(items, indent=2))
    spec = spec_of(
        tiny, file, tmp_path / "out", None, FOUR_TOKENS, prompt=None, image_root=str(folder)
    )
    run_in_process(spec)
    longer = [turn("user", "Look", None), turn("assistant", "Yes."), turn("user", "Why?")]
    assert answers(tmp_path / "out") == {
        "007": reference_text(tiny_reference, [turn("user", None, PROMPT)], [IMAGES["0.png"]]),
        "8": reference_text(tiny_reference, longer, [IMAGES["1.png"]]),
        "text": reference_text(tiny_reference, [turn("user", "Hello")], []),
        "lost": (0, None),
    }
    assert "A cat." in column_by_id(tmp_path / "out", "conversations")["007"]


@pytest.mark.parametrize("column", ["messages", "chat"])
def test_a_sharegpt_file_with_a_list_of_images(tiny, tiny_reference, folder, tmp_path, column):
    messages = [
        {"role": "user", "content": "<image>or<image>"},
        {"role": "assistant", "content": "A"},
    ]
    row = {column: messages, "images": ["images/0.png", "images/1.png"]}
    (file := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    flags = {"prompt_column": column, "number_rows": True} if column == "chat" else {}
    run_in_process(spec_of(tiny, file, tmp_path / "out", None, FOUR_TOKENS, prompt=None, **flags))
    images = [IMAGES["0.png"], IMAGES["1.png"]]
    expected = reference_text(tiny_reference, [turn("user", None, "or", None)], images)
    assert answers(tmp_path / "out") == {f"{file}#1": expected, f"{file}#2": expected}


def test_a_prompt_that_is_other_json_stays_text(tmp_path):
    (file := tmp_path / "a.csv").write_text('image,prompt\na.png,"[{""x"": 1}]"\n')
    source = open_source(file, prompt=None)
    (row,), _ = read_input(file, prompt=None)
    request = source.reader.request(next(source.units()), row)
    assert request.chat.messages[0]["content"][1] == '[{"x": 1}]'


@pytest.mark.parametrize(
    "content", [b"", "file_name,é\n".encode("cp1252"), b"file_name\nabsent.png"]
)
def test_unusable_metadata_is_an_error_only_if_the_job_needs_it(tmp_path, content, caplog):
    touch(tmp_path, "images/a.png")
    (tmp_path / "metadata.csv").write_bytes(content)
    assert [row.id for row in read_input(tmp_path)[0]] == [f"{tmp_path}/images/a.png"]
    assert "metadata.csv is skipped" in caplog.text
    with pytest.raises(ValueError, match=r"metadata\.csv"):
        read_input(tmp_path, prompt="Is it {text}?")


def test_an_image_with_two_captions(tmp_path):
    touch(tmp_path, "a.png")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,x\na.png,y\n")
    assert [row.id for row in read_input(tmp_path)[0]] == [
        f"{tmp_path}/a.png{n}" for n in ("", "#3")
    ]


def test_a_glob_may_name_a_hidden_folder(tmp_path):
    (tmp_path / "_rows").mkdir()
    (tmp_path / "_rows/a.csv").write_text("image\na.png\n")
    assert len(read_input(f"{tmp_path}/_r*/a.csv")[0]) == 1


@pytest.mark.parametrize(
    ("cell", "is_read"),
    [
        ({"from": ["human", "model"], "value": ["<image>\nWhy?", "So."]}, True),
        ([{"role": "User", "content": [{"type": "text", "text": "<image>Why?"}]}], True),
        ([{"user": "Why?", "assistant": "So."}], False),
        ([], False),
    ],
)
def test_a_conversation_is_never_sent_as_json(tmp_path, cell, is_read):
    (file := tmp_path / "a.jsonl").write_text(
        json.dumps({"image": "/a.png", "conversations": cell})
    )
    source = open_source(file, prompt=None, prompt_column="conversations")
    (row,), _ = read_input(file, prompt=None, prompt_column="conversations")
    request = source.reader.request(next(source.units()), row)
    message = {"role": "user", "content": [{"type": "image", "image": "/a.png"}, "Why?"]}
    assert request.chat.messages == [message] if is_read else "list of turns" in str(request.error)
    assert row.id == f"{file}#1"


def test_an_openai_line_takes_the_system_prompt_and_relative_paths(tmp_path):
    part = {"type": "image_url", "image_url": {"url": "a.png"}}
    body = {"messages": [{"role": "user", "content": [part]}]}
    (file := tmp_path / "a.jsonl").write_text(
        json.dumps({"custom_id": 7, "method": "POST", "body": body})
    )
    source = open_source(file, prompt=None, system_prompt="Be brief.")
    (row,), _ = read_input(file, prompt=None)
    system, user = source.reader.request(next(source.units()), row).chat.messages
    assert (row.id, system["content"]) == ("7", "Be brief.")
    assert user["content"][0]["image"] == f"{tmp_path}/a.png"
    with pytest.raises(ValueError, match="leave out --prompt"):
        read_input(file)
