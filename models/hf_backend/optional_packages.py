"""Lets transformers load a processor without the packages that only its video part needs.

Many processors include a video processor, which needs torchvision. Each torchvision release works
with one build of torch only, so it is not a dependency. Without it, transformers preprocesses
images with Pillow, and the backend never passes a video. Pixtral's processor, which Mistral 3 uses
too, needs torchvision only for an import.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

from foveate.models.errors import ModelError

_patch_lock = threading.Lock()  # overlapping patches would restore each other's replacements


@contextlib.contextmanager
def without_video_packages() -> Iterator[None]:
    """A processor that is loaded in this context has no video processor if torchvision is missing.

    transformers has no option for that, so it is patched until the context ends.
    """
    from transformers import ProcessorMixin
    from transformers.models import pixtral
    from transformers.models.auto.video_processing_auto import AutoVideoProcessor
    from transformers.models.smolvlm import processing_smolvlm
    from transformers.utils import import_utils

    with _patch_lock, contextlib.ExitStack() as patches:
        if not import_utils.is_torchvision_available():
            check: Any = ProcessorMixin.check_argument_for_proper_class

            def check_unless_video(processor: Any, name: str, part: Any) -> Any:
                return None if name == "video_processor" else check(processor, name, part)

            for patch in (
                mock.patch.object(AutoVideoProcessor, "from_pretrained", return_value=None),
                mock.patch.object(ProcessorMixin, check.__name__, check_unless_video),
                mock.patch.object(pixtral, "PixtralProcessor", pixtral_processor_class()),
            ):
                patches.enter_context(patch)
        # SmolVLM2's constructor demands num2words, which only spells a video's number of frames.
        if getattr(processing_smolvlm, "num2words", True) is None:
            patches.enter_context(mock.patch.object(processing_smolvlm, "num2words", _no_num2words))
        yield


def pixtral_processor_class() -> Any:
    """Its module imports one function from torchvision's image processor. Pillow's has it too."""
    package = "transformers.models.pixtral"
    name = f"{package}.image_processing_pixtral"
    pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(name, pillow)
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[name] is pillow:
            del sys.modules[name]


def _no_num2words(number: int) -> NoReturn:
    raise ModelError("This model needs num2words for video: pip install num2words.")
