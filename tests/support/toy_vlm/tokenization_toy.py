from transformers import PreTrainedTokenizerFast


class ToyTokenizer(PreTrainedTokenizerFast):
    """Reads ~ as a question mark, which shows whether this class was used."""

    def _encode_plus(self, text, *arguments, **options):
        text = text.replace("~", "?") if isinstance(text, str) else text
        return super()._encode_plus(text, *arguments, **options)
