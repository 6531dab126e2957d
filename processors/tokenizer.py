"""A checkpoint's tokenizer, with a way to keep a model's markers as plain text."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from foveate.models.errors import ModelError
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint

# A break inside a marker keeps it from being recognised, and is removed before the text is cut
# into pieces. Both are Unicode noncharacters, which are reserved for such internal use.
_EARLY_BREAK = "\ufdd0\ufdef\ufdd1"  # for markers that are matched before normalising
_LATE_BREAK = "\ufdd2\ufdee\ufdd3"  # and for the few that are matched after


def load_tokenizer(checkpoint: Checkpoint, as_stored: bool = False) -> Any:
    """transformers' tokenizer. With `as_stored`, it may not rebuild the steps in tokenizer.json."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = checkpoint.folder
    if name := checkpoint.classes.get("AutoTokenizer"):
        with remote_code.warn_on_error(), remote_code.wrap_errors(name):
            own = remote_code.load_class(name, folder).from_pretrained(folder)
            own.decode(own.encode("a"))  # code for another transformers often fails only here
            return own
    has_json = (folder / "tokenizer.json").is_file()
    if not has_json and not any((folder / n).is_file() for n in ("tokenizer.model", "vocab.json")):
        raise checkpoint.missing("tokenizer.json")
    # AutoTokenizer would insist on the checkpoint's own class, or reuse another checkpoint's.
    names_own = any(own.role == "AutoTokenizer" for own in checkpoint.code_references(native=True))
    loader: Any = (
        PreTrainedTokenizerFast if has_json and (as_stored or names_own) else AutoTokenizer
    )
    try:
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise ModelError(
            f"Cannot load the tokenizer in {folder} ({error}): repair or fetch it again."
        ) from error


class Tokenizer:
    def __init__(
        self, tokenizer: Any, image_tag: re.Pattern[str], typable: Collection[str] = ()
    ) -> None:
        """Takes over a transformers tokenizer, and adds the removal of breaks to its steps."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(
            {number for number, token in added.items() if token.special}
        ).union(tokenizer.all_special_ids)
        self.named_tokens: dict[str, str] = dict(tokenizer.special_tokens_map)
        self.bos_id: int | None = tokenizer.bos_token_id
        self.eos_id: int | None = tokenizer.eos_token_id
        self.pad_id: int | None = tokenizer.pad_token_id
        self._vocabulary_size = len(tokenizer)
        self._added_ids = frozenset(added)
        self.longest_token = max(map(len, tokenizer.get_vocab()))  # in characters

        markers = [t for t in added.values() if t.special or re.fullmatch("<.+>", t.content)]
        markers = [token for token in markers if token.content not in typable]
        self._late_markers = {token.content for token in markers if token.normalized}
        patterns = [re.escape(token.content) for token in markers if len(token.content) > 1]
        self._markers = re.compile(f"(?=({'|'.join([image_tag.pattern, *patterns])}))")
        # A tokenizer that is written in Python has no steps to add to.
        self.removes_breaks = hasattr(tokenizer, "backend_tokenizer")
        if self.removes_breaks:
            self._add_steps(tokenizer.backend_tokenizer)
        self.encode("")  # the first call resets padding and truncation, which is not thread-safe

    def _add_steps(self, backend: Any) -> None:
        steps = [normalizers.Replace(_EARLY_BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if self._late_markers:
            splits = [pre_tokenizers.Split(_LATE_BREAK, "removed"), backend.pre_tokenizer]
            backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in splits if s is not None])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        encode = self._tokenizer.encode
        if self.removes_breaks or unescape(text) == text:
            return list(encode(text, add_special_tokens=add_special_tokens, verbose=False))
        pieces = re.split(f"{_EARLY_BREAK}|{_LATE_BREAK}", text)
        ids = [number for piece in pieces for number in self.encode(piece, False)]
        if add_special_tokens:
            return list(self._tokenizer.build_inputs_with_special_tokens(ids))
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Ids that have an embedding but no token give no text."""
        known = [n for n in token_ids if n < self._vocabulary_size or n in self._added_ids]
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def find(self, token: str) -> int | None:
        number: int | None = self._tokenizer.convert_tokens_to_ids(token)
        known = number is not None and self._tokenizer.convert_ids_to_tokens(number) == token
        return number if known else None

    def require(self, token: str) -> int:
        number = self.find(token)
        if number is None:
            raise ModelError(f"The tokenizer has no {token}: use the one from the same checkpoint.")
        return number

    def escape(self, texts: Sequence[str]) -> list[str]:
        """`texts` in a form whose markers `encode` takes as ordinary characters.

        They are searched as one, since a template may join them with nothing between.
        """
        breaks = {
            match.start(): _LATE_BREAK if match[1] in self._late_markers else _EARLY_BREAK
            for match in self._markers.finditer("".join(texts))
        }
        if not breaks:
            return list(texts)
        places = itertools.count()
        return ["".join(char + breaks.get(next(places), "") for char in text) for text in texts]


def unescape(text: str) -> str:
    return text.replace(_EARLY_BREAK, "").replace(_LATE_BREAK, "")
