"""Installs a checkpoint's remote code in `transformers_modules`, for many processes to import.

transformers copies code into that cache as it loads, with no lock and not atomically. It writes
nothing where the copy is already right, so each load comes after `install_all`, which holds a lock.
"""

import contextlib
import filecmp
import hashlib
import importlib.util
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foveate.models.errors import ModelError
from foveate.models.loading.code_references import CONFIG_FILES, CodeReference, auto_maps
from foveate.models.loading.locks import file_lock

logger = logging.getLogger(__name__)

_DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "flash_attn": "flash-attn",
    "google": "protobuf",
    "open_clip": "open-clip-torch",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


class InstalledCode(NamedTuple):
    folder: Path  # to load the model from, which has its code from other repositories too
    classes: Mapping[str, str]  # by role
    cache: Path | None


def install_all(
    code: Mapping[CodeReference, Mapping[str, Path]], folder: Path, optional: bool
) -> InstalledCode:
    """`code` has each class's files. If it is `optional`, a class that fails is left out."""
    if not code:
        return InstalledCode(folder, {}, None)
    cache = _modules_cache()
    if any(reference.repository for reference in code):
        folder = _link_external_code(folder, _merge_code(code.values()), cache)
    classes = {}
    for reference, files in code.items():
        with warn_on_error(optional):
            _install(reference, files, folder, cache)
            classes[reference.role] = reference.name
    return InstalledCode(folder, classes, cache)


def _modules_cache() -> Path:
    """transformers' modules cache, or a private temporary folder if that is read-only."""
    from transformers import dynamic_module_utils

    default = Path(dynamic_module_utils.HF_MODULES_CACHE).expanduser()
    with contextlib.suppress(OSError):
        default.mkdir(parents=True, exist_ok=True)
        if os.access(default, os.W_OK):
            return default.resolve()
    private = Path(tempfile.gettempdir(), f"foveate-modules-{os.getuid()}")
    with contextlib.suppress(OSError):
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return private
    raise ModelError(f"Cannot write to {default}: set HF_MODULES_CACHE to a writable folder.")


def use_modules_cache(cache: Path) -> None:
    """Switches to `cache`, in a process that was running before its node driver chose it."""
    from transformers import dynamic_module_utils

    previous = str(dynamic_module_utils.HF_MODULES_CACHE)
    vars(dynamic_module_utils)["HF_MODULES_CACHE"] = str(cache)
    if previous != str(cache) and previous in sys.path:
        sys.path.remove(previous)
    if str(cache) not in sys.path:
        sys.path.append(str(cache))
    # Packages that came from another cache would look for their modules only there.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "transformers_modules" and hasattr(module, "__path__"):
            folder = str(cache.joinpath(*name.split(".")))
            module.__path__ = list(dict.fromkeys([folder, *module.__path__]))
    importlib.invalidate_caches()


def check_packages(reference: CodeReference, files: Mapping[str, Path]) -> None:
    from transformers.dynamic_module_utils import get_imports

    imported = {package for path in files.values() for package in get_imports(path)}
    if missing := sorted(name for name in imported if importlib.util.find_spec(name) is None):
        line = " ".join(_DISTRIBUTIONS.get(name, name) for name in missing)
        raise ModelError(
            f"{reference.name} imports {', '.join(missing)}, which this Python lacks: "
            f"run `pip install {line}`."
        )


def _install(
    reference: CodeReference, files: Mapping[str, Path], folder: Path, cache: Path
) -> None:
    """Copies the code into the cache, and repairs a copy whose writer was killed."""
    from transformers.dynamic_module_utils import get_cached_module_file

    use_modules_cache(cache)
    with file_lock(cache / "foveate.lock"), wrap_errors(reference.name):
        package = (cache / get_cached_module_file(folder, reference.file)).parent
        for name, path in files.items():  # transformers overlooks `from . import name`
            if not (package / name).is_file() or not filecmp.cmp(path, package / name, False):
                shutil.copyfile(path, package / ".draft")
                (package / ".draft").replace(package / name)
    importlib.invalidate_caches()


def _merge_code(modules: Iterable[Mapping[str, Path]]) -> dict[str, Path]:
    merged: dict[str, Path] = {}
    for files in modules:
        for name, path in files.items():
            if merged.setdefault(name, path).read_bytes() != path.read_bytes():
                raise ModelError(
                    f"auto_map takes two different files named {name} from two repositories: "
                    "copy the code into one folder with the model, and rename one."
                )
    return merged


def _link_external_code(folder: Path, code: Mapping[str, Path], cache: Path) -> Path:
    """Returns a folder of symlinks, in which code from other repositories appears as local.

    transformers would ask the hub for that code's newest commit, in each process and on each load.
    """
    sources = {path.name: path for path in folder.iterdir() if path.is_file()} | dict(code)
    configs = {}
    for name in sources.keys() & CONFIG_FILES:
        values = json.loads(sources.pop(name).read_text(encoding="utf-8-sig"))
        for auto_map in auto_maps(values):
            auto_map.update({role: _without_repository(entry) for role, entry in auto_map.items()})
        configs[name] = json.dumps(values)
    identity = repr((sorted(sources.items()), sorted(configs.items())))
    view = cache / "foveate" / hashlib.sha256(identity.encode()).hexdigest()[:24] / folder.name
    with file_lock(cache / "foveate.lock"):
        if not view.is_dir():
            view.parent.mkdir(parents=True, exist_ok=True)
            temporary = Path(tempfile.mkdtemp(dir=view.parent))
            temporary.chmod(0o755)
            for name, path in sources.items():
                (temporary / name).symlink_to(path)
            for name, text in configs.items():
                (temporary / name).write_text(text, encoding="utf-8")
            temporary.rename(view)
    return view


def _without_repository(entry: Any) -> Any:
    if isinstance(entry, list):
        return [_without_repository(part) for part in entry]
    return entry.rpartition("--")[2] if isinstance(entry, str) else entry


def load_class(name: str, folder: Path) -> Any:
    """Bypasses the Auto classes, which would register the class for other checkpoints too."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    with wrap_errors(name):
        return get_class_from_dynamic_module(name, folder, local_files_only=True)


@contextlib.contextmanager
def wrap_errors(what: str) -> Iterator[None]:
    """Turns third-party code's errors into `ModelError`, and disables its terminal prompt."""
    from transformers import dynamic_module_utils

    prompt_timeout = dynamic_module_utils.TIME_OUT_REMOTE_CODE
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"Cannot load {what} ({type(error).__name__}: {cause}).") from error
    finally:
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = prompt_timeout


@contextlib.contextmanager
def warn_on_error(enabled: bool = True) -> Iterator[None]:
    """Logs a `ModelError` and continues: a native family does not need a checkpoint's code."""
    try:
        yield
    except ModelError as error:
        if not enabled:
            raise
        logger.warning("%s This model is built in, and goes on without that code.", error)
