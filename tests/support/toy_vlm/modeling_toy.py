import torch
from transformers import GenerationMixin, LlamaModel, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_toy import ToyConfig
from .toy_sizes import IMAGE_TOKENS


class ToyModel(PreTrainedModel, GenerationMixin):
    config_class = ToyConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        text = config.text_config
        self.tower = torch.nn.Linear(3 * config.image_side**2 // IMAGE_TOKENS, text.hidden_size)
        self.decoder = LlamaModel(text)
        self.lm_head = torch.nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, pixel_values=None, attention_mask=None, position_ids=None, **rest):
        embedded = self.decoder.embed_tokens(input_ids)
        if pixel_values is not None and input_ids.shape[1] > 1:
            if not pixel_values.flatten(1).any(1).all():
                raise ZeroDivisionError("a black image")
            rows = self.tower(pixel_values.view(-1, self.tower.in_features))
            embedded[input_ids == self.config.image_token_id] = rows
        decoded = self.decoder(
            inputs_embeds=embedded, attention_mask=attention_mask, position_ids=position_ids, **rest
        )
        hidden, cache = decoded.to_tuple()  # the cache field's name differs between releases
        return CausalLMOutputWithPast(None, self.lm_head(hidden), cache)
