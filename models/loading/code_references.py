"""Finds the classes that a checkpoint's `auto_map` entries name, and their source files.

Nothing here runs the code.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveate.models.errors import ModelError
from foveate.models.loading.config import Config

CONFIG_FILES = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
# The first of these that a checkpoint names is its vision-language model.
MODEL_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForVision2Seq",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModel",
)
_NATIVE_CLASSES = ("AutoConfig", "AutoTokenizer")


@dataclass(frozen=True, slots=True)
class CodeReference:
    role: str  # such as AutoConfig
    repository: str | None  # None if the code is in the checkpoint's repository
    name: str  # module.Class

    @property
    def file(self) -> str:
        return f"{self.name.partition('.')[0]}.py"


def auto_maps(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The `auto_map`s of one config file. transformers 5 nests some in the processor's config."""
    if isinstance(values.get("auto_map"), list):  # as old tokenizers wrote it
        values["auto_map"] = {"AutoTokenizer": values["auto_map"]}
    for section in (values, values.get("image_processor"), values.get("video_processor")):
        if isinstance(section, dict) and isinstance(section.get("auto_map"), dict):
            yield section["auto_map"]


def code_references(configs: Iterable[Config], native: bool) -> list[CodeReference]:
    """The classes that the native engine, or else the transformers backend, would load."""
    found: dict[str, CodeReference] = {}
    for config in configs:
        for auto_map in auto_maps(dict(config.values)):
            for role, entry in auto_map.items():
                # Of a pair, the second is the fast class, which transformers prefers.
                named = [text for text in (entry if isinstance(entry, list) else [entry]) if text]
                if named:
                    repository, _, name = str(named[-1]).rpartition("--")
                    found[role] = CodeReference(role, repository or None, name)
    if native:
        return [found[role] for role in _NATIVE_CLASSES if role in found]
    model = next((role for role in MODEL_CLASSES if role in found), None)
    return [found[role] for role in found if role == model or not role.startswith("AutoModel")]


def code_files(reference: CodeReference, find: Callable[[str], Path | None]) -> dict[str, Path]:
    """The class's module, and every module that it reaches by relative imports."""
    files: dict[str, Path] = {}
    pending = [reference.file]
    while pending:
        name = pending.pop()
        if name in files:
            continue
        if Path(name).name != name or (path := find(name)) is None:
            raise ModelError(
                f"{reference.name} needs {name}, which is not with the model: copy the whole "
                "folder, or run `foveate download` while the hub can be reached."
            )
        files[name] = path
        pending += _relative_imports(path)
    return files


def _relative_imports(path: Path) -> list[str]:
    try:
        tree = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        raise ModelError(f"{path} is not valid Python ({error}): repair it.") from None
    return [
        f"{module}.py"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level == 1
        for module in ([node.module] if node.module else [alias.name for alias in node.names])
    ]
