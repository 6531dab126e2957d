"""The processor of the transformers backend: validates a prompt, then calls `AutoProcessor`."""

import inspect
import math
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from foveate.models.errors import ModelError
from foveate.models.files import ModelFiles
from foveate.models.hf_backend.model import needs_trust
from foveate.models.hf_backend.optional_packages import without_video_packages
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat.markers import SAMPLE_IMAGE_SIZE, Markers
from foveate.processors.chat.template import (
    AsText,
    MessageFormatter,
    TemplateMessages,
    as_parts,
    stored_template,
)
from foveate.processors.cost import check_aborted
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.hf_backend.page_size import page_size
from foveate.processors.layout import ProcessedPrompt, PromptSize
from foveate.processors.media.admission import charge_decoding, open_images, text_layer
from foveate.processors.media.images import OpenedImage
from foveate.processors.media.pdf.reader import one_prompt
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.media.sources import ImageLimits
from foveate.processors.processor import (
    check_token_ids,
    read_prompt,
    refuse_video,
    render_chat,
)
from foveate.processors.prompts import Chat, Message, Prompt, PromptInput, RawPrompt
from foveate.processors.settings import ProcessorSettings
from foveate.processors.tokenizer import Tokenizer, unescape

_HELD_BYTES = 7  # for each pixel: the PIL image, and the processor's array
_RESIZE_BYTES = 8  # for each pixel of the image that the processor is resizing
_PROCESSOR_ROLES = {"AutoProcessor", "AutoImageProcessor", "AutoTokenizer"}
_NUMBERED_TAG = "<|image_{number}|>\n"  # for Phi, whose processors have no single image token

Inputs = dict[str, Any]  # the outputs of transformers' processor


class _Processed(NamedTuple):
    inputs: Inputs
    opened: list[OpenedImage]
    by_image: list[Inputs]


def load_processor(files: ModelFiles) -> Any:
    from transformers import AutoProcessor

    checkpoint = Checkpoint(files.folder)
    remote_roles = {ref.role for ref in checkpoint.code_references(native=False)} & _PROCESSOR_ROLES
    try:
        with remote_code.wrap_errors(f"the processor in {files.folder}"), without_video_packages():
            name = files.classes.get("AutoProcessor")
            loader = remote_code.load_class(name, files.folder) if name else AutoProcessor
            processor = loader.from_pretrained(files.folder, trust_remote_code=bool(files.classes))
        if not hasattr(processor, "tokenizer"):
            raise ModelError(
                f"{files.folder} has no processor that takes both images and text, which the "
                "transformers backend needs: use a checkpoint that `AutoProcessor` can load."
            )
    except ModelError as error:
        if remote_roles and not files.classes:
            raise needs_trust(checkpoint, "processor") from error
        raise
    return processor


class TransformersProcessor:
    """A `PromptProcessor` that wraps the checkpoint's transformers processor."""

    def __init__(self, files: ModelFiles, config: Any, settings: ProcessorSettings) -> None:
        self.settings = settings
        self._files = files
        self._refuse_video = partial(refuse_video, config.model_type)
        self._processor = load_processor(files)
        self._image_id: int | None = getattr(config, "image_token_id", None)
        tag = getattr(self._processor, "image_token", None)
        tag = getattr(self._processor, "image_placeholder_token", tag)  # which it then expands
        self._tag = None if tag is None else str(tag)
        self._has_numbered_tags = config.model_type == "phi3_v"
        pattern = (
            r"<\|image_\d+\|>" if self._has_numbered_tags else re.escape(self._tag or "<image>")
        )
        with remote_code.wrap_errors(f"the tokenizer in {files.folder}"):
            self.tokenizer = Tokenizer(self._processor.tokenizer, re.compile(pattern))
        template = getattr(self._processor, "chat_template", None)
        self._template = (
            template if isinstance(template, str) else stored_template(Checkpoint(files.folder))
        )
        generation = Checkpoint(files.folder).read("generation_config.json", required=False)
        self._markers = Markers(
            self.tokenizer,
            [config.to_dict(), generation.values, vars(self._processor)],
            self._template,
            self._formatter_for,
            self._sample_image_ids,
        )
        self._option_names = _option_names(self._processor)
        self.pixel_budget = PixelBudget(settings.image_limits.memory_bytes)
        self._lock = threading.Lock()  # a processor may change its tokenizer's settings as it runs
        settings.options({}, self._option_names)  # invalid defaults fail at startup

    def load_tokenizer(self) -> Any:
        return load_processor(self._files).tokenizer

    @one_prompt()
    def measure(
        self, given: PromptInput, with_previews: bool = False, max_tokens: int | None = None
    ) -> PromptSize:
        prompt, made = self._process(given, split=False)
        opened = made.opened
        previews = [preview_url(o, self.pixel_budget) for o in opened] if with_previews else None
        return PromptSize(prompt.token_ids, len(prompt.image_indices), [], previews=previews)

    @one_prompt()
    def __call__(self, given: RawPrompt, max_tokens: int | None = None) -> ProcessedPrompt:
        prompt, made = self._process(given, split=True)
        if (count := len(prompt.token_ids)) >= (limit := self.settings.max_model_len):
            raise RequestError(
                f"The prompt takes {count} tokens ({len(prompt.image_indices)} of them for "
                f"images), which leaves no room for an answer in max_model_len={limit}. Shorten "
                "the text, send fewer images, or raise max_model_len.",
                code=ErrorCode.PROMPT_TOO_LONG,
            )
        return self._for_engine(replace(prompt, text_layer=text_layer(made.opened)), made.by_image)

    def _split_by_image(
        self, inputs: Inputs, images: list[Image.Image], options: Mapping[str, Any]
    ) -> list[Inputs]:
        """Each image's inputs, for a subclass that has the images encoded one by one."""
        return []

    def _for_engine(self, prompt: ProcessedPrompt, by_image: list[Inputs]) -> ProcessedPrompt:
        return prompt

    def _image_indices(self, inputs: Mapping[str, Any]) -> NDArray[np.int64]:
        """Some processors mark an image's positions with negative ids."""
        token_ids = inputs["input_ids"][0].numpy()
        return np.flatnonzero((token_ids == self._image_id) | (token_ids < 0))

    def _process(self, given: PromptInput, split: bool) -> tuple[ProcessedPrompt, _Processed]:
        prompt = (
            self._render(given)
            if isinstance(given, Chat)
            else read_prompt(given, self.settings, self._refuse_video)
        )
        for image in prompt.images:
            image.check_options()
        if any(image.detail == "low" for image in prompt.images):
            raise RequestError(
                "transformers' processor cannot honour detail='low': leave it out, or ask for "
                "fewer tiles with the model's own mm_processor_kwargs."
            )
        made = self._inputs(prompt, split)
        inputs = made.inputs
        token_ids: list[int] = inputs["input_ids"][0].tolist()
        image_indices = self._image_indices(inputs)
        if not token_ids:
            raise RequestError("The prompt is empty: give some text.")
        if self._image_id is not None and bool(len(image_indices)) != bool(prompt.images):
            raise RequestError(
                f"The prompt has {len(image_indices)} image tokens for {len(prompt.images)} "
                "images: write one tag for each image or page, as "
                f"{self._tag or 'the model card shows'}."
            )
        processed = ProcessedPrompt(
            text=unescape(prompt.content) if isinstance(prompt.content, str) else None,
            token_ids=token_ids,
            items=[],
            image_indices=image_indices,
            layout=np.empty((0, 2), np.int64),
            item_uses=[],
            cache_salt=prompt.cache_salt,
            reply=prompt.reply,
            model_inputs=inputs,
        )
        return processed, made

    def _render(self, chat: Chat) -> Prompt:
        template = chat.chat_template or self.settings.chat_template or self._template
        if template is None:
            raise RequestError(
                "This checkpoint has no chat template: give a chat_template, or write the prompt "
                "yourself and use `generate`."
            )
        prompt = render_chat(chat, template, self._markers, self.settings, self._refuse_video)
        if not self.tokenizer.removes_escapes and unescape(str(prompt.content)) != prompt.content:
            raise RequestError(
                "The text holds one of the model's own markers, which its tokenizer cannot take "
                "as plain text: remove it."
            )
        return prompt

    def _formatter_for(self, template: str) -> MessageFormatter:
        return as_parts if "image" in template else self._as_text

    def _sample_image_ids(self) -> list[int]:
        tag = _NUMBERED_TAG.format(number=1) if self._has_numbered_tags else self._tag or ""
        try:
            inputs = self._run(tag, [Image.new("RGB", SAMPLE_IMAGE_SIZE)], {})
        except RequestError:  # some processors take only whole prompts
            return []
        return list(inputs["input_ids"][0].tolist())

    def _as_text(self, messages: Sequence[Message]) -> TemplateMessages:
        if self._has_numbered_tags:
            return AsText(_NUMBERED_TAG)(messages)
        if self._tag is None and any(not isinstance(p, str) for m in messages for p in m.parts):
            raise ValueError("it takes only text, and the processor names no image token")
        return AsText(f"{self._tag}\n")(messages)

    def _inputs(self, prompt: Prompt, split: bool) -> _Processed:
        options = self.settings.options(prompt.mm_processor_kwargs, self._option_names)
        if isinstance(prompt.content, list):
            if prompt.images:
                raise RequestError(
                    "transformers' processor takes images only with text: give 'prompt' in "
                    "place of 'prompt_token_ids'."
                )
            check_token_ids(prompt.content, self.settings.vocab_size)
            token_ids = torch.tensor([prompt.content])
            inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
            return _Processed(inputs, [], [])
        self.settings.check_characters(len(prompt.content), self.tokenizer)
        if not prompt.add_special_tokens:
            options["add_special_tokens"] = False
        sizer = partial(page_size, getattr(self._processor, "image_processor", None), options)
        sources = [image.source for image in prompt.images]
        opened = open_images(sources, self.settings.image_limits, [sizer] * len(sources))
        charge_decoding(opened)
        with self.pixel_budget.hold(_memory_bytes(opened, self.settings.image_limits)):
            images = []
            for image in opened:
                images.append(image.decode())
                check_aborted()
            inputs = self._run(prompt.content, images, options)
            # If the template writes the BOS token, the tokenizer adds a second one.
            has_two_bos = inputs["input_ids"][0, :2].tolist() == [self.tokenizer.bos_id] * 2
            if prompt.from_chat and has_two_bos:
                bos_token = self.tokenizer.named_tokens["bos_token"]
                inputs = self._run(prompt.content.removeprefix(bos_token), images, options)
            by_image = self._split_by_image(inputs, images, options) if split else []
            images.clear()  # before their memory is given to another request
        return _Processed(inputs, opened, by_image)

    def _run(self, text: str, images: list[Image.Image], options: Mapping[str, Any]) -> Inputs:
        try:
            with self._lock:
                inputs = self._processor(
                    text=text, images=images or None, return_tensors="pt", **options
                )
        except Exception as error:
            raise RequestError(
                f"The model's processor rejects this prompt ({type(error).__name__}: {error}). "
                "Check that it has one image tag for each image."
            ) from None
        return {name: value for name, value in inputs.items() if value is not None}


def _memory_bytes(images: Sequence[OpenedImage], limits: ImageLimits) -> int:
    """The processor takes all of a prompt's images at once, and at their full size."""
    pixels = [math.prod(image.size) for image in images]
    in_progress = [_RESIZE_BYTES * count for count in pixels]
    in_progress += [image.decode_bytes for image in images]
    size = _HELD_BYTES * sum(pixels) + max(in_progress, default=0)
    if size > limits.memory_bytes:
        raise RequestError(
            f"The prompt's images take {size:,} bytes of memory in transformers' processor, and "
            f"the limit is {limits.memory_bytes:,}. Send fewer or smaller images, or raise "
            "image_memory_bytes.",
            code=ErrorCode.IMAGE_TOO_LARGE,
        )
    return size


def _option_names(processor: Any) -> set[str]:
    """The valid mm_processor_kwargs. transformers ignores unknown ones, with at most a warning."""
    images = getattr(processor, "image_processor", None)
    names = set(getattr(getattr(images, "valid_kwargs", None), "__annotations__", ()))
    for call in (processor.__call__, getattr(images, "preprocess", processor.__call__)):
        parameters = inspect.signature(call).parameters.values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return names - {"audio", "images", "return_tensors", "text", "videos"}
