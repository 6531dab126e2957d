"""A column picks each row's LoRA adapter, and the job's record knows the adapters' content."""

import shutil

import pytest

from tests.cluster.batch.test_row_settings import write_lines
from tests.support.checkpoints.idefics3 import few_cases
from tests.support.jobs import Job, column_by_id, run, run_in_process, spec_of


@pytest.fixture
def manifest(tmp_path):
    case = few_cases()[0]
    case.images[0].save(tmp_path / "a.png")
    cells = {"base": None, "one": "everywhere", "two": " decoder", "typo": "decodr"}
    rows = ({"id": n, "image": "a.png", "prompt": case.question, "lora": cells[n]} for n in cells)
    return write_lines(tmp_path / "rows.jsonl", *rows)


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
    spec = spec_of(
        tiny, manifest, tmp_path / "out", options, sampling, prompt=None, has_adapters=True
    )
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


@pytest.mark.slow
def test_the_command(cpu_node, tiny, tiny_reference, tiny_cases, adapters, manifest, tmp_path):
    flags = [f"--lora-modules={name}={tuned.folder}" for name, tuned in adapters.items()]
    flags += ["--model", tiny, "--max-tokens", 8, "--ignore-eos", "--address", cpu_node.address]
    Job(manifest, tmp_path / "out", *flags).finish()
    check_answers(tmp_path / "out", tiny_reference, tiny_cases, adapters)
