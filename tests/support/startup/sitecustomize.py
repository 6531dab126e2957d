"""Defers garbage collection during imports, in every Python process that a test starts.

Most of the suite's CPU time goes to importing torch and Ray, and the collector takes an eighth of
that. The default thresholds return once the imports are over.
"""

import gc
import sys

_DEFAULT_THRESHOLDS = gc.get_threshold()
_IMPORT_THRESHOLDS = (100_000, 20, 20)
_module_count = 0


def _choose_thresholds(phase, _info):
    global _module_count
    if phase == "stop":
        is_importing = len(sys.modules) > _module_count
        _module_count = len(sys.modules)
        gc.set_threshold(*(_IMPORT_THRESHOLDS if is_importing else _DEFAULT_THRESHOLDS))


gc.callbacks.append(_choose_thresholds)
