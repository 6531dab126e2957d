"""Qwen3.5: images and video as in Qwen3-VL."""

from foveate.processors.families.qwen3_vl import Qwen3VlProcessor


class Qwen35Processor(Qwen3VlProcessor):
    def read_settings(self) -> None:
        super().read_settings()
        # A note on the tokenizer's pipeline. transformers does not read it.
        self._checkpoint.read("tokenizer_config.json", required=False).ignore("pretokenize_regex")
