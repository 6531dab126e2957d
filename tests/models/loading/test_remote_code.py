"""A checkpoint's remote code, in one process."""

import inspect
import os
import shutil
from pathlib import Path

import pytest

from foveate import LLM, ModelError
from foveate.models.files import FileRequest, resolve_files
from foveate.models.loading.remote_code import use_modules_cache
from foveate.processors.prompts import ask_about
from tests.support.answers import check_alone, check_together, greedy
from tests.support.checkpoints.recipes import CARRIED, load_cases
from tests.support.pictures import picture
from tests.support.remote import add_code, edit, save_witnessed

SLOW_TOKENIZER = """
import json, pathlib
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    def __init__(self, **options):
        stored = json.loads(pathlib.Path(options["name_or_path"], "tokenizer.json").read_text())
        self._ids = stored["model"]["vocab"]
        self._ids |= {token["content"]: token["id"] for token in stored["added_tokens"]}
        self._tokens = {number: token for token, number in self._ids.items()}
        super().__init__(**options)
        self.add_tokens([token["content"] for token in stored["added_tokens"]], True)

    vocab_size = property(lambda self: len(self._ids))
    get_vocab = lambda self: dict(self._ids)
    _tokenize = lambda self, text: list(text.replace(" ", "\\u0120").replace("\\n", "\\u010a"))
    _convert_token_to_id = lambda self, token: self._ids.get(token)
    _convert_id_to_token = lambda self, number: self._tokens.get(number)
    convert_tokens_to_string = lambda self, tokens: "".join(tokens)
"""


@pytest.fixture(autouse=True)
def no_terminal_prompt(monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", asked.append)
    yield
    assert not asked


@pytest.fixture
def witnessed(tiny, tmp_path):
    return save_witnessed(tiny, tmp_path / "model", tmp_path / "witness")


def prepend(path, line):
    path.write_text(f"{line}\n{path.read_text()}")


def test_a_built_in_family_uses_the_checkpoints_config_and_tokenizer(witnessed, tiny_cases):
    with LLM(witnessed, trust_remote_code=True, dtype="float32") as llm:
        check_together(llm, tiny_cases)
        tilde, question = llm.generate(["~", "?"], greedy(1))
        assert type(llm.get_tokenizer()).__module__.startswith("transformers_modules.")
    assert tilde.prompt_token_ids == question.prompt_token_ids


def test_a_process_follows_its_node_to_another_cache(witnessed, toy, tmp_path):
    LLM(toy, trust_remote_code=True).close()
    prepend(witnessed / "tokenization_toy.py", "# No other test has imported this text.")
    earlier = Path(os.environ["HF_MODULES_CACHE"])
    use_modules_cache(tmp_path / "other")
    try:
        with LLM(witnessed, trust_remote_code=True) as llm:
            source = inspect.getfile(type(llm.get_tokenizer()))
    finally:
        use_modules_cache(earlier)
    assert Path(source).is_relative_to(tmp_path / "other")


def test_no_code_runs_without_trust(witnessed, toy, tmp_path, tiny_cases):
    LLM(toy, trust_remote_code=True).close()  # trust in one call does not carry over
    with pytest.raises(ModelError, match=r"ToyModel.*trust_remote_code=True"):
        LLM(toy)
    edit(witnessed / "config.json", scale_factor=2)
    for path in witnessed.glob("*.py"):
        prepend(path, f"open({str(tmp_path / 'ran')!r}, 'w')")
    with LLM(witnessed, dtype="float32") as llm:
        check_alone(llm, tiny_cases[:1])
    assert not (tmp_path / "ran").exists()


def test_a_processor_that_needs_trust_says_so(tiny_copy):
    add_code(tiny_copy)
    for name in ("processor_config.json", "tokenizer_config.json"):
        edit(tiny_copy / name, processor_class="ToyProcessor", image_processor=None)
    with pytest.raises(ModelError, match=r"processor.*trust_remote_code=True"):
        LLM(tiny_copy, model_impl="transformers")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from transformers import GoneLongAgo", "GoneLongAgo"),
        ("import absent_package", "pip install absent_package"),
        ("def broken(:", "not valid Python"),
        ("from .absent import name", "needs absent.py"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_broken_code(witnessed, toy, tmp_path, tiny_cases, caplog, line, message):
    edit(witnessed / "config.json", scale_factor=2)
    for name in ("configuration_witness.py", "tokenization_toy.py"):
        prepend(witnessed / name, line)
    with LLM(witnessed, trust_remote_code=True, dtype="float32") as llm:
        check_alone(llm, tiny_cases[:1])
    assert message in caplog.text and "goes on without" in caplog.text

    needs_it = shutil.copytree(toy, tmp_path / "toy")
    prepend(needs_it / "toy_sizes.py", line)
    with pytest.raises(ModelError, match=message):
        LLM(needs_it, trust_remote_code=True)


@pytest.mark.parametrize("name", ["phi35_vision", "h2ovl_2b"])
def test_a_built_in_family_whose_code_is_not_there(checkpoint_of, name):
    with LLM(checkpoint_of(name), trust_remote_code=True, dtype="float32") as llm:
        check_alone(llm, load_cases(CARRIED / name)[:2])


def test_a_tokenizer_that_is_written_in_python(tiny_copy, tiny_cases):
    (tiny_copy / "letters.py").write_text(SLOW_TOKENIZER)
    edit(tiny_copy / "tokenizer_config.json", auto_map=["letters.Letters", None])
    with LLM(tiny_copy, trust_remote_code=True, dtype="float32") as llm:
        assert type(llm.get_tokenizer()).__name__ == "Letters"
        check_together(llm, tiny_cases)
        plain, marked = (ask_about([picture(9, 9)], text).messages for text in ("a", "<image>"))
        plain, marked = llm.chat([plain, marked], greedy(1))
    assert len(marked.prompt_token_ids) == len(plain.prompt_token_ids) + len("<image>") - 1


def test_a_copy_that_was_cut_short_is_repaired_and_the_folder_is_never_written(witnessed):
    def snapshot(folder):
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*.py")}

    request = FileRequest(model=str(witnessed), trust_remote_code=True)
    before = sorted(os.listdir(witnessed))  # noqa: PTH208
    cache = resolve_files(request).modules
    installed = snapshot(cache)
    resolve_files(request)
    assert snapshot(cache) == installed
    copies = [path for path in installed if (witnessed / path.name).is_file()]
    intact = [path for path in copies if path.read_bytes() == (witnessed / path.name).read_bytes()]
    newest = max((p for p in intact if p.name == "configuration_witness.py"), key=installed.get)
    for path in newest.parent.glob("[ct]*.py"):
        path.write_bytes(path.read_bytes()[:9])
    LLM(witnessed, trust_remote_code=True).close()
    assert sorted(os.listdir(witnessed)) == before  # noqa: PTH208


def test_a_cache_that_cannot_be_written(witnessed, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    cache = "transformers.dynamic_module_utils.HF_MODULES_CACHE"
    monkeypatch.setattr(cache, str(tmp_path / "file/modules"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    LLM(witnessed, trust_remote_code=True).close()
    assert list(Path(tmp_path).glob("foveate-modules-*/**/configuration_witness.py"))
