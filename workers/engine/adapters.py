"""Finds, reads and checks each request's LoRA adapter, and keeps the recent ones in memory."""

import hashlib
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles, is_folder
from foveate.models.loading.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter
from foveate.models.lora import Adapter, LoraTargets
from foveate.processors import cost
from foveate.processors.errors import RequestError
from foveate.processors.layout import KEY_BYTES, ProcessedPrompt
from foveate.workers.config.lora import LoRARequest
from foveate.workers.config.options import EngineOptions

_SECONDS_TO_LOAD = 1.0
_MIN_CACHED = 8


class AdapterStore:
    """Thread-safe. The model's own adapter and `lora_modules` are read once, at the start.

    A request's folder is read again whenever its files have changed.
    """

    def __init__(
        self,
        options: EngineOptions,
        files: ModelFiles,
        targets: LoraTargets,
        resolve: Callable[[str], Path],
    ) -> None:
        config = options.lora_config
        assert config is not None
        self._max_rank = config.max_rank
        self._targets = targets
        self._resolve = resolve
        self._capacity = options.max_cpu_loras or max(_MIN_CACHED, config.slots)
        self._lock = threading.Lock()
        self._loading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by path
        self._hub_folders: dict[str, Path] = {}  # so that a hub id stays at one commit
        self._cached: OrderedDict[tuple[object, ...], Adapter] = OrderedDict()
        self._default = self._read(options.model, files.adapter) if files.adapter else None
        self._named = {
            name: self._read(name, resolve(path))
            for name, path in (options.lora_modules or {}).items()
        }

    def get(self, request: LoRARequest | str | None) -> Adapter | None:
        """A string is a name in `lora_modules`."""
        if request is None:
            return self._default
        if isinstance(request, str):
            if request not in self._named:
                known = ", ".join(self._named) or "none"
                raise RequestError(f"lora_modules has no adapter {request!r:.80}. It has {known}.")
            return self._named[request]
        try:
            return self._load(request)
        except ModelError as error:
            raise RequestError(str(error)) from None

    def with_own_keys(self, prompt: ProcessedPrompt, adapter: Adapter) -> ProcessedPrompt:
        """If the adapter changes the images' embeddings, they get other encoder cache keys."""
        if not self._targets.touches_tower(adapter):
            return prompt
        salt = adapter.digest.encode()
        items = [
            replace(item, key=hashlib.sha256(salt + item.key).digest()[:KEY_BYTES])
            for item in prompt.items
        ]
        return replace(prompt, items=items)

    def _load(self, request: LoRARequest) -> Adapter:
        path = request.lora_path
        if adapter := self._find(path):
            return adapter
        cost.charge(_SECONDS_TO_LOAD)
        with self._loading[path]:
            if adapter := self._find(path):
                return adapter
            folder = self._hub_folders.get(path) or self._resolve(path)
            if not is_folder(path):
                self._hub_folders[path] = folder
            version = _version(path)  # before the read, so that a later change is seen
            adapter = self._read(request.lora_name, folder)
            with self._lock:
                self._cached[version] = adapter
                if len(self._cached) > self._capacity:
                    self._cached.popitem(last=False)
            return adapter

    def _find(self, path: str) -> Adapter | None:
        version = _version(path)
        with self._lock:
            if version in self._cached:
                self._cached.move_to_end(version)
            return self._cached.get(version)

    def _read(self, name: str, folder: Path) -> Adapter:
        try:
            adapter = read_adapter(folder)
            self._targets.check(adapter)
            if adapter.max_rank > (limit := self._max_rank):
                raise ModelError(
                    f"Its rank is {adapter.max_rank}, and max_lora_rank is {limit}: raise that."
                )
        except ModelError as error:
            raise ModelError(f"The adapter {name} cannot be applied. {error}") from None
        return adapter


def _version(path: str) -> tuple[object, ...]:
    """Changes when a folder's files do. For a hub id, it is constant."""
    try:
        stats = [
            (Path(path).expanduser() / name).stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
        ]
    except (OSError, ValueError):
        return (path,)
    return (path, *((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))
