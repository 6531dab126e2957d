"""Replaces the engine by a model that only sleeps, in each process with this folder on its path.

It answers `STAND_IN_ROWS_PER_SECOND` rows a second, or at once. Each answer is its time and its
process's id.
"""

import os
import queue
import sys
import threading
import time
from concurrent.futures import Future
from types import ModuleType, SimpleNamespace
from typing import Any


class SleepingEngine:
    max_model_len = 1
    processor = SimpleNamespace(settings=SimpleNamespace(answer_room=lambda max_tokens: 0))

    def __init__(self, options: object) -> None:
        from foveate import SamplingParams

        self.default_params = SamplingParams(temperature=0)
        self._seconds = 1 / float(os.environ.get("STAND_IN_ROWS_PER_SECOND", "inf"))
        self._waiting: queue.SimpleQueue[tuple[float, Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, prompt: object, params: object, lora: object = None) -> SimpleNamespace:
        handle = SimpleNamespace(future=Future(), exception=None)
        self._waiting.put((time.time(), handle.future))
        return handle

    def close(self) -> None:
        pass

    def _run(self) -> None:
        from foveate import CompletionOutput, RequestOutput

        due = 0.0
        while True:
            arrival, future = self._waiting.get()
            due = max(due, arrival) + self._seconds
            if (pause := due - time.time()) > 0:
                time.sleep(pause)
            text = f"{time.time()} {os.getpid()}"
            output = CompletionOutput(index=0, text=text, finish_reason="stop")
            future.set_result(RequestOutput(request_id="", outputs=[output]))


_launch: Any = ModuleType("foveate.cluster.launch")
_launch.start_engine = SleepingEngine
sys.modules[_launch.__name__] = _launch
