"""A column picks each row's LoRA adapter, and the job's record knows the adapters' content."""

import os
import shutil

import pytest

from tests.cluster.batch.test_row_settings import write_lines
from tests.support.checkpoints.idefics3 import few_cases
from tests.support.jobs import Job, column_by_id, run, run_in_process, spec_of
from tests.support.remote import edit


@pytest.fixture
def manifest(tmp_path):
    case = few_cases()[0]
    case.images[0].save(tmp_path / "a.png")
    cells = {"base": None, "one": "everywhere", "two": " decoder", "typo": "decodr"}
    rows = ({"id": n, "image": "a.png", "prompt": case.question, "lora": cells[n]} for n in cells)
    return write_lines(tmp_path / "rows.jsonl", *rows)


@pytest.fixture
def hub(hub, tmp_path, monkeypatch):
    hub.serve_this_process(monkeypatch, tmp_path / "cache")
    return hub


@pytest.fixture
def published(hub, tiny, adapters, tmp_path):
    """Puts `tiny` and its adapters on the hub. Returns the adapters' folders."""
    hub.publish("acme/base", tiny)
    folders = {n: shutil.copytree(one.folder, tmp_path / n) for n, one in adapters.items()}
    for name, folder in folders.items():
        edit(folder / "adapter_config.json", base_model_name_or_path="acme/base")
        hub.publish(f"acme/{name}", folder)
    return folders


def check_answers(folder, tiny_reference, tiny_cases, adapters):
    cases = [tiny_cases[0], *(tuned.cases[0] for tuned in adapters.values())]
    texts = tiny_reference.processor.batch_decode(
        [case.token_ids[:8] for case in cases], skip_special_tokens=True
    )
    expected = dict(zip(("base", "one", "two", "typo"), [*texts, None], strict=True))
    assert column_by_id(folder, "generated_text") == expected
    assert (
        "no adapter 'decodr'. It has everywhere, decoder" in column_by_id(folder, "error")["typo"]
    )


def test_a_column_of_adapters(tiny, tiny_reference, tiny_cases, adapters, manifest, tmp_path):
    modules = {n: shutil.copytree(one.folder, tmp_path / n) for n, one in adapters.items()}
    options = {"lora_modules": modules, "dtype": "float32"}
    sampling = {"max_tokens": 8, "ignore_eos": True}
    spec = spec_of(tiny, manifest, tmp_path / "out", options, sampling, prompt=None)
    run_in_process(spec)
    check_answers(tmp_path / "out", tiny_reference, tiny_cases, adapters)
    assert run(spec).asked == []
    shutil.copytree(modules["everywhere"], modules["decoder"], dirs_exist_ok=True)
    with pytest.raises(ValueError, match="another job: adapters was"):
        run(spec)


def test_a_job_on_an_adapter_does_not_resume_with_other_weights(adapters, folder, tmp_path):
    own = shutil.copytree(adapters["decoder"].folder, tmp_path / "own")
    spec = spec_of(own, folder, tmp_path / "out")
    run(spec)
    shutil.copytree(adapters["everywhere"].folder, own, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=r"differs in adapter_config.json, adapter_model"):
        run(spec)


def test_the_warnings_about_adapters_that_no_row_picks(tiny, adapters, folder, tmp_path, caplog):
    options = {"lora_modules": {"tuned": adapters["decoder"].folder}}
    body = {"model": "tuned", "messages": [{"role": "user", "content": "Hi"}]}
    requests = write_lines(tmp_path / "requests.jsonl", {"custom_id": "a", "body": body})
    run(spec_of(tiny, requests, tmp_path / "picked", options, prompt=None))
    assert not caplog.messages
    run(spec_of(tiny, folder, tmp_path / "unpicked", options))
    assert "--lora-modules has no effect" in caplog.text


def test_a_job_on_a_hub_adapter_keeps_its_commits(hub, published, tiny_copy, folder, tmp_path):
    run(spec_of("acme/decoder", folder, tmp_path / "out", limit=1))
    with pytest.raises(ValueError, match="model was 'acme/decoder' and is now 'acme/everywhere'"):
        run(spec_of("acme/everywhere", folder, tmp_path / "out"))
    hub.publish("acme/base", tiny_copy)
    moved = hub.publish("acme/decoder", published["everywhere"])
    assert len(run(spec_of("acme/decoder", folder, tmp_path / "out")).asked) == 6
    with pytest.raises(ValueError, match="another job"):
        run(spec_of("acme/decoder", folder, tmp_path / "out", {"revision": moved}))


@pytest.mark.slow
def test_the_workers_of_a_resumed_job_load_the_commits_that_it_began_with(
    cpu_node, hub, published, tiny_copy, tiny_reference, adapters, manifest, tmp_path
):
    """The model is a local adapter, so only the record and the pins name its base's commit."""
    model = published["everywhere"]
    out = tmp_path / "out"
    options = {"lora_modules": {"decoder": "acme/decoder"}}
    sampling = {"max_tokens": 8, "ignore_eos": True}
    run(spec_of(model, manifest, out, options, sampling, prompt=None, limit=1))
    (tiny_copy / "model.safetensors").write_text("another model")
    hub.publish("acme/base", tiny_copy)
    hub.publish("acme/decoder", published["everywhere"])
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    flags = ["--model", model, "--lora-modules=decoder=acme/decoder", "--max-tokens", 8]
    flags += ["--ignore-eos", "--download-dir", "downloads", "--address", cpu_node.address]
    Job(manifest, out, *flags, env=os.environ | variables, cwd=tmp_path).finish()
    tokens = adapters["decoder"].cases[0].token_ids[:8]
    expected = tiny_reference.processor.decode(tokens, skip_special_tokens=True)
    assert column_by_id(out, "generated_text")["two"] == expected


@pytest.mark.slow
def test_the_command(cpu_node, tiny, tiny_reference, tiny_cases, adapters, manifest, tmp_path):
    flags = [f"--lora-modules={name}={tuned.folder}" for name, tuned in adapters.items()]
    flags += ["--model", tiny, "--max-tokens", 8, "--ignore-eos", "--address", cpu_node.address]
    Job(manifest, tmp_path / "out", *flags).finish()
    check_answers(tmp_path / "out", tiny_reference, tiny_cases, adapters)
