from transformers import LlamaConfig, PretrainedConfig

from .toy_sizes import IMAGE_SIDE


class ToyConfig(PretrainedConfig):
    model_type = "toy_vlm"
    sub_configs = {"text_config": LlamaConfig}  # noqa: RUF012

    def __init__(self, text_config=None, image_token_id=0, image_side=IMAGE_SIDE, **kwargs):
        is_read = isinstance(text_config, LlamaConfig)
        self.text_config = text_config if is_read else LlamaConfig(**text_config or {})
        self.image_token_id = image_token_id
        self.image_side = image_side
        super().__init__(**kwargs)
