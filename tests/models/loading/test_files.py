"""Which of a checkpoint's files win, and what is said about those that cannot be loaded."""

import email.utils
import shutil
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file

from foveate import LLM, LoRARequest, ModelError
from foveate.cli.download import download
from foveate.deploy.config import ServerConfig
from foveate.deploy.local import fitted_to_this_machine
from foveate.models.files import FileRequest, resolve_files
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat.template import stored_template
from tests.models.loading.test_config_keys import CASE, edit
from tests.support.answers import check_alone
from tests.support.checkpoints.idefics3 import Reference, _pillow_processor
from tests.support.hub import StandInHub


@pytest.fixture
def hub(tiny_copy, tmp_path, monkeypatch):
    """Serves `tiny_copy` as acme/tiny to this process."""
    with StandInHub() as hub:
        hub.publish("acme/tiny", tiny_copy)
        hub.serve_this_process(monkeypatch, tmp_path / "cache")
        yield hub


@pytest.fixture(params=["folder", "hub"])
def model(request, tiny_copy):
    if request.param == "folder":
        return tiny_copy
    request.getfixturevalue("hub")
    return "acme/tiny"


@pytest.fixture(scope="module")
def old_shards(tiny, tmp_path_factory):
    old = transformers.AutoModelForImageTextToText.from_pretrained(tiny)
    old.lm_head.weight.data.neg_()
    other = tmp_path_factory.mktemp("shards")
    old.save_pretrained(other, max_shard_size="40KB")
    return list(other.glob("model*"))


@pytest.mark.parametrize("named", [None, "model.safetensors.index.json"])
def test_the_weights_are_those_that_transformers_picks(model, tiny_copy, old_shards, named):
    for path in old_shards:
        shutil.copy(path, tiny_copy)
    edit(tiny_copy / "config.json", {"transformers_weights": named})
    with LLM(model, dtype="float32") as llm:
        check_alone(llm, [Reference(tiny_copy).answer(CASE)])


def test_an_adapter_beside_its_base_model_is_applied(model, tiny_copy, adapters):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(adapters["everywhere"].folder / name, tiny_copy)
    edit(tiny_copy / "adapter_config.json", {"base_model_name_or_path": "acme/gone"})
    with LLM(model, dtype="float32") as llm:
        check_alone(llm, adapters["everywhere"].cases[:1])
    with pytest.raises(ModelError, match="cannot honour LoRA adapters"):
        LLM(model, model_impl="transformers")


def test_adapters_and_their_base_come_from_the_hub(hub, adapters, tmp_path):
    own = shutil.copytree(adapters["everywhere"].folder, tmp_path / "adapter")
    edit(own / "adapter_config.json", {"base_model_name_or_path": "acme/tiny"})
    hub.publish("acme/tuned", own)
    hub.publish("acme/other", adapters["decoder"].folder)
    with LLM("acme/tuned", dtype="float32", enable_lora=True) as llm:
        check_alone(llm, adapters["everywhere"].cases[:1])
        case = adapters["decoder"].cases[0]
        for _ in range(2):
            request = LoRARequest("other", 1, "acme/other")
            case.check(llm.generate(case.prompt, case.params, lora_request=request)[0])
    assert hub.downloads["acme/other", "adapter_model.safetensors"] == 1


def test_download_prints_the_adapters_folder_and_not_its_bases(adapters, capsys):
    folder = adapters["decoder"].folder
    download.__wrapped__(str(folder), source={})
    assert capsys.readouterr().out == f"{folder}\n"


@pytest.mark.parametrize(("name", "cause"), [("gone", "not a folder"), ("", "bitsandbytes")])
def test_an_unusable_base_is_traced_to_its_adapter(tiny_copy, adapters, tmp_path, name, cause):
    own = shutil.copytree(adapters["decoder"].folder, tmp_path / "adapter")
    edit(own / "adapter_config.json", {"base_model_name_or_path": str(tiny_copy / name)})
    edit(tiny_copy / "config.json", {"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(ModelError, match=f"is a LoRA adapter.*{cause}.*in lora_modules"):
        LLM(own)


def test_the_server_downloads_only_weights_that_can_run(hub, tiny_copy, tmp_path):
    packed = shutil.copytree(tiny_copy, tmp_path / "packed")
    edit(packed / "config.json", {"quantization_config": {"quant_method": "bitsandbytes"}})
    hub.publish("acme/packed", packed)
    fitted_to_this_machine(ServerConfig(models=[{"model": "acme/tiny"}]))
    with pytest.raises(ModelError, match="bitsandbytes"):
        fitted_to_this_machine(ServerConfig(models=[{"model": "acme/packed"}]))
    assert hub.downloads["acme/tiny", "model.safetensors"] == 1
    assert hub.downloads["acme/packed", "model.safetensors"] == 0


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("pytorch_model.bin", "save_pretrained"),
        ("pytorch_model-00001-of-00002.bin", "save_pretrained"),
        ("model-00001-of-00002.safetensors", "model.safetensors.index.json"),
        ("model.fp16.safetensors", "rename"),
        ("model-Q4_K_M.gguf", "converted from"),
    ],
)
def test_weights_of_another_kind_are_named(model, tiny_copy, name, fix):
    (tiny_copy / "model.safetensors").rename(tiny_copy / name)
    with pytest.raises(ModelError, match=f"has no model.safetensors. It has {name}, .*{fix}"):
        LLM(model)


def test_transformers_still_loads_a_folders_pickled_weights(tiny_copy, tiny_cases):
    torch.save(load_file(tiny_copy / "model.safetensors"), tiny_copy / "pytorch_model.bin")
    (tiny_copy / "model.safetensors").unlink()
    with LLM(tiny_copy, dtype="float32", model_impl="transformers") as llm:
        check_alone(llm, tiny_cases[:1])


def test_a_variant_from_the_hub_loads_through_transformers(hub, tiny_copy):
    edit(tiny_copy / "config.json", {"text_config": {"hidden_act": "relu"}})
    with LLM("acme/tiny", dtype="float32") as llm:
        check_alone(llm, [Reference(tiny_copy).answer(CASE)])


@pytest.mark.parametrize(
    "names",
    [
        ["chat_template.jinja", "chat_template.json"],
        ["chat_template.jinja", "chat_template.json", "processor_config.json"],
        ["chat_template.jinja", "tokenizer_config.json"],
        ["chat_template.json", "tokenizer_config.json"],
        ["additional_chat_templates/default.jinja", "tokenizer_config.json"],
        ["additional_chat_templates/default.jinja", "chat_template.jinja"],
    ],
    ids="+".join,
)
def test_the_template_is_the_one_that_transformers_picks(tiny_copy, names):
    (tiny_copy / "chat_template.jinja").unlink()
    for name in names:
        path = tiny_copy / name
        path.parent.mkdir(exist_ok=True)
        if name.endswith(".jinja"):
            path.write_text(name)
        else:
            edit(path, {"chat_template": name})
    processor = _pillow_processor(tiny_copy)
    checkpoint = Checkpoint(tiny_copy)
    assert stored_template(checkpoint) == processor.chat_template
    if processor.tokenizer.chat_template:
        expected = processor.tokenizer.get_chat_template()
        assert stored_template(checkpoint, tokenizer_first=True) == expected


def test_a_template_may_be_one_of_several_named_ones(tiny_copy):
    templates = {"default": "first", "tool_use": "second"}
    edit(tiny_copy / "processor_config.json", {"chat_template": templates})
    expected = _pillow_processor(tiny_copy).chat_template["default"]
    assert stored_template(Checkpoint(tiny_copy)) == expected


@pytest.fixture
def waits(monkeypatch):
    """The lengths of this process's sleeps, which return at once."""
    seconds = []
    monkeypatch.setattr(time, "sleep", lambda wait: wait >= 1 and seconds.append(wait))
    return seconds


def fetch(**options):
    return resolve_files(FileRequest(model="acme/tiny", **options))


@pytest.mark.parametrize("target", [("GET", "listing"), ("GET", "model.safetensors")], ids=str)
@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "40"}, 40),
        (429, {"RateLimit": '"api";r=0;t=55'}, 55),
        (503, {"Retry-After": "7"}, 7),
        (502, {}, 1),
    ],
)
def test_a_busy_hub_is_asked_again_when_it_says(hub, waits, target, status, headers, seconds):
    hub.refusals[target] = [(status, headers)]
    assert fetch().has_weights
    (wait,) = waits
    assert seconds <= wait <= seconds + 1


def test_retry_after_may_be_a_date(hub, waits):
    date = email.utils.formatdate(time.time() + 200, usegmt=True)
    hub.refusals["GET", "listing"] = [(503, {"Retry-After": date})]
    assert fetch().has_weights
    assert waits == [pytest.approx(200, abs=30)]


def test_a_cache_without_weights_does_not_end_the_retries(hub, waits):
    fetch(weights=False)
    hub.refusals["GET", "listing"] = [(429, {"Retry-After": "60"})]
    assert fetch().has_weights


def test_waiting_is_bounded(hub, waits, caplog):
    hub.refusals["GET", "listing"] = [(429, {"Retry-After": "86400"}), *[(503, {})] * 6]
    with pytest.raises(ModelError, match="HTTP 429: try again in 86400 s"):
        fetch()
    with pytest.raises(ModelError, match="HTTP 503: try again later"):
        fetch()
    assert waits == [1, 2, 4, 8, 16]
    folder = fetch().folder
    hub.refusals["GET", "listing"] = [(429, {"Retry-After": "60"})]
    assert fetch().folder == folder
    assert len(waits) == 5
    assert "the cached commit is used" in caplog.text
