"""Qwen3-VL: images as in Qwen2-VL, and a chat format with no default system message."""

from foveate.processors.families.qwen2_vl import TURNS_TEMPLATE, Qwen2VlProcessor
from foveate.processors.families.qwen_video import Qwen3VlVideoProcessor


class Qwen3VlProcessor(Qwen2VlProcessor):
    fallback_template = TURNS_TEMPLATE
    video_class = Qwen3VlVideoProcessor
