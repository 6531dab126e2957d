"""The real-size checkpoints with random weights, which a command's tasks share."""

from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.runner import Context
from benchmarks.support.random_models import DEEPSEEK, PHI, QWEN, save_weights
from tests.support.checkpoints import qwen_vl

RANDOM_MODELS = {model.name: model for model in (QWEN, PHI, DEEPSEEK)}


def checkpoint(context: Context, name: str) -> Path:
    """Saves it at its first use. A rehearsal's is tiny."""
    model = RANDOM_MODELS[name]
    folder = context.scratch / name
    if not folder.exists():
        draft = context.scratch / f"{name}, unfinished"  # a task may be killed while it writes
        if context.rehearsal and model is QWEN:
            qwen_vl.save_tiny_checkpoint(draft, model.recipe)
        else:
            model = replace(model, sizes={}) if context.rehearsal else model
            save_weights(model.save_config(draft), draft, context.device)
        draft.rename(folder)
    return folder
