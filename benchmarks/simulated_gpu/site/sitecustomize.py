"""Gives every engine the simulated GPU, in each process with this folder on its path."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _ReplaceRunner:
    """Waits for the import, since most of Ray's processes never load torch."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name != "foveate.workers.startup":
            return None
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_replace(module: ModuleType) -> None:
            execute(module)
            from benchmarks.simulated_gpu.executor import load_simulated_gpu

            module.load_runner = load_simulated_gpu

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, _ReplaceRunner)
