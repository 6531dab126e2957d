"""The commands, as real processes."""

import inspect
import json
import os
import re
import subprocess
import sys
from dataclasses import fields

import pyarrow.parquet as pq
import pytest

from foveate.cli import ask
from foveate.workers.config.options import EngineOptions
from tests.support.checkpoints.idefics3 import Case
from tests.support.hosts import need_namespaces
from tests.support.pdfs import rendered, text_pdf
from tests.support.pictures import encoded, picture
from tests.support.server import free_port

PROMPT = "What is this?"


def foveate(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "foveate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def flags(tiny):
    return [
        "--model",
        tiny,
        "--prompt",
        PROMPT,
        "--max-tokens",
        8,
        "--ignore-eos",
        "--dtype",
        "float",
    ]


def text_for(reference, *images, **options):
    tokens = reference.answer(Case(PROMPT, list(images), options), 8).token_ids
    return reference.processor.decode(tokens, skip_special_tokens=True)


def test_help_imports_nothing_heavy():
    done = foveate("batch", "--help", prefix=["env", "PYTHONPROFILEIMPORTTIME=1"])
    assert "Parquet" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy", "pyarrow"}


def test_every_option_has_a_flag():
    # A token on a command line would show in `ps`, and these commands read the user's files.
    without = {"hf_token", "allowed_local_media_path", "seed", "max_logprobs"}
    # `ask` has one request, and takes its adapter as the model.
    without |= {"enable_lora", "lora_modules", "max_loras", "max_lora_rank", "max_cpu_loras"}
    flags = inspect.signature(ask).parameters.keys() - {"seed"}  # that is the sampling seed
    assert {option.name for option in fields(EngineOptions)} - flags == without


def test_ask(flags, tiny_reference, tmp_path):
    images = [picture(50, 40, 1), picture(33, 70, 2)]
    for n, image in enumerate(images):
        image.save(tmp_path / f"{n}.png")
    done = foveate("ask", tmp_path / "0.png", tmp_path / "1.png", *flags, "--detail", "low")
    expected = text_for(tiny_reference, *images, do_image_splitting=False)
    assert done.stdout.split() == expected.split()
    assert "cut off" in done.stderr


def test_ask_about_some_pages(flags, tiny_reference, tmp_path):
    content = text_pdf("One", "Two", "Three")
    (tmp_path / "a.pdf").write_bytes(content)
    done = foveate("ask", tmp_path / "a.pdf", *flags, "--pages", "2-", "--dpi", 30)
    expected = text_for(tiny_reference, *rendered(content, dpi=30)[1:])
    assert done.stdout.split() == expected.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "absent.png"], "Cannot read absent.png"),
        (["ask", "--pages", "3-1"], "pages must be like"),
        (["ask", "--top-p", 2], "top_p must be"),
        (["ask", "--hf-overrides", "{"], "--hf-overrides must be JSON"),
        (["batch", "absent", "out"], "absent does not exist"),
        (["batch", "examples/images", "examples"], "holds other files"),
    ],
)
def test_a_usage_error_is_one_line(flags, arguments, message, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    done = foveate(*arguments, *flags)
    assert done.returncode == 1
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_batch_gives_every_image_file_a_row(flags, tiny_reference, tmp_path):
    folder, out = tmp_path / "photos", tmp_path / "out"
    (folder / "deeper").mkdir(parents=True)
    names = [*(f"{n}.png" for n in range(9)), "deeper/a b#%41.PNG", os.fsdecode(b"caf\xe9.png")]
    images = {name: picture(40 + n, 60, n) for n, name in enumerate(names)}
    for name, image in images.items():
        (folder / name).write_bytes(encoded(image))
    (folder / "cut.jpg").write_bytes(encoded(picture(99, 99), "JPEG")[:900])
    (folder / "empty.webp").touch()
    (folder / "dangling.gif").symlink_to("absent")
    (folder / "deeper/loop").symlink_to(folder)
    (folder / "notes.txt").write_text("not an image")

    done = foveate("batch", folder, out, *flags)
    assert done.returncode == 0, done.stderr
    assert "Wrote 14 rows" in done.stdout and "with an error: 3" in done.stdout
    assert "of another kind: 1" in done.stdout
    table = pq.read_table(out)
    assert table.column_names == [
        *("id", "generated_text", "finish_reason", "prompt_tokens", "generated_tokens"),
        *("detail_reduced", "error"),
    ]
    rows = {row["id"].removeprefix(f"{folder}/"): row for row in table.to_pylist()}
    for name, image in images.items():
        row = rows[name.replace("\udce9", r"\udce9")]
        assert (row["generated_text"], row["error"]) == (text_for(tiny_reference, image), None)
    assert "cut off" in rows["cut.jpg"]["error"]
    assert "empty" in rows["empty.webp"]["error"]
    assert "No such file" in rows["dangling.gif"]["error"]
    assert json.loads((out / "_foveate.json").read_text())["format_version"] == 1
    assert " E " not in done.stderr and "14/14" in done.stderr
    assert "Wrote 0 rows" in foveate("batch", folder, out, *flags).stdout
    assert "--overwrite" in foveate("batch", folder, out, *flags, "--prompt", "Why?").stderr


@pytest.mark.slow
def test_overwrite_keeps_the_old_answers_if_the_model_cannot_start(flags, tiny_copy, tmp_path):
    picture(9, 9).save(tmp_path / "a.png")
    (tiny_copy / "model.safetensors").write_bytes(b"junk")
    out = tmp_path / "out"
    out.mkdir()
    for name in ("_foveate.json", "part-000000.parquet"):
        (out / name).write_text("old")
    done = foveate("batch", tmp_path, out, *flags, "--model", tiny_copy, "--overwrite")
    assert done.returncode == 1
    assert "model.safetensors" in done.stderr.splitlines()[-1]
    assert (out / "part-000000.parquet").read_text() == "old"


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_batch_listens_and_connects_on_loopback_only(flags, tiny_reference, tmp_path, ranks):
    need_namespaces("strace")
    picture(9, 9).save(tmp_path / "a.png")
    trace, out = tmp_path / "trace", tmp_path / "out"
    # A network namespace with only loopback, so that even a failing run contacts nothing.
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-o", trace]
    flags += ["--tensor-parallel-size", ranks]
    done = foveate("batch", tmp_path, out, *flags, prefix=isolated + traced)
    assert done.returncode == 0, done.stderr
    texts = pq.read_table(out)["generated_text"].to_pylist()
    assert texts == [text_for(tiny_reference, picture(9, 9))]
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_an_address_at_which_nothing_listens():
    done = foveate("doctor", "--address", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1 and "No Ray cluster answers" in done.stderr


@pytest.mark.slow
def test_doctor_with_no_cluster(tiny):
    done = foveate("doctor", tiny)
    assert done.returncode == 0, done.stdout + done.stderr
    for finding in ("transformers 5.", "in torch.", "runs natively", "2 ranks on 1 node(s)"):
        assert finding in done.stdout
