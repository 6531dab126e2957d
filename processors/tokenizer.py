"""Loads a checkpoint's tokenizer, escapes markers in user text, and tells markup from control."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from foveate.models.errors import ModelError
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint

# A marker is an added token or an image tag. An escape sequence inside a marker stops the
# tokenizer from matching it, and is removed before pre-tokenization ends. The sequences are Unicode
# noncharacters, which are reserved for internal use.
_ESCAPE = "\ufdd0\ufdef\ufdd1"  # for markers that are matched before normalisation
_NORMALIZED_ESCAPE = "\ufdd2\ufdee\ufdd3"  # for the few that are matched after it
_NONCHARACTERS = re.compile("[\ufdd0-\ufdef]+")
_NONCHARACTER_PAIR = re.compile("[\ufdd0-\ufdef]{2}")

# Control tokens that a tokenizer may not declare as such. Each pattern matches a token's
# lower-case words, joined by spaces.
_CONTROL_NAMES = (
    r"s|bos|eos|eo[tm]( id)?|end|(start|begin|end) ?of ?(text|sentence|turn|role|utterance)",
    r"im \w+|(start|end) header id|inst|system|user|assistant",
    r"((start|begin|end) of |global |fake token around )?(image|img|vision|video|audio)( .+)?",
    r"row col",  # a tile's position
    r"pad|unk|(place ?holder|reserved|unused)( .+)?",
)
_CONTROL_NAME = re.compile("|".join(_CONTROL_NAMES))


def load_tokenizer(checkpoint: Checkpoint, as_stored: bool = False) -> Any:
    """Loads a transformers tokenizer. `as_stored` uses tokenizer.json's pipeline unchanged."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = checkpoint.folder
    if name := checkpoint.classes.get("AutoTokenizer"):
        with remote_code.warn_on_error(), remote_code.wrap_errors(name):
            tokenizer = remote_code.load_class(name, folder).from_pretrained(folder)
            # Code written for another transformers release often fails only when it is used.
            tokenizer.decode(tokenizer.encode("a"))
            return tokenizer
    has_json = (folder / "tokenizer.json").is_file()
    if not has_json and not any((folder / n).is_file() for n in ("tokenizer.model", "vocab.json")):
        raise checkpoint.missing("tokenizer.json")
    # AutoTokenizer would require the checkpoint's remote class, or reuse another checkpoint's.
    names_remote_class = any(
        ref.role == "AutoTokenizer" for ref in checkpoint.code_references(native=True)
    )
    loader: Any = (
        PreTrainedTokenizerFast if has_json and (as_stored or names_remote_class) else AutoTokenizer
    )
    try:
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise ModelError(
            f"Cannot load the tokenizer in {folder} ({error}): repair or fetch it again."
        ) from error


class Tokenizer:
    def __init__(self, tokenizer: Any, image_tag: re.Pattern[str]) -> None:
        """Modifies `tokenizer`, so that its pipeline removes the escape sequences."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(
            {token_id for token_id, token in added.items() if token.special}
        ).union(tokenizer.all_special_ids)
        self.named_tokens: dict[str, str] = dict(tokenizer.special_tokens_map)
        self.bos_id: int | None = tokenizer.bos_token_id
        self.eos_id: int | None = tokenizer.eos_token_id
        self.pad_id: int | None = tokenizer.pad_token_id
        self._vocabulary_size = len(tokenizer)
        self._added_ids = frozenset(added)
        self.longest_token = max(map(len, tokenizer.get_vocab()))  # in characters

        # The added tokens that are not ordinary words or spaces. Some of them are markers.
        self.control_tokens: dict[int, str] = {
            token_id: token.content
            for token_id, token in added.items()
            if token_id in self.special_ids or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        # What `skip_special_tokens` omits. The other special tokens are markup, such as DocTags.
        self.skipped_ids = _without_markup(self.special_ids, tokenizer, image_tag)
        self._normalized_markers = {
            token for token_id, token in self.control_tokens.items() if added[token_id].normalized
        }
        longest_first = sorted(self.control_tokens.values(), key=len, reverse=True)
        patterns = [re.escape(token) for token in longest_first if len(token) > 1]
        self._image_tag = image_tag
        # Some tokenizers have thousands of these, which must not be tried at every character.
        firsts = re.escape("".join(sorted({token[0] for token in longest_first if len(token) > 1})))
        tokens = [f"(?=[{firsts}])(?:{'|'.join(patterns)})"] if patterns else []
        self._candidates = re.compile(f"(?=({'|'.join([image_tag.pattern, *tokens])}))")
        # A tokenizer that is written in Python has no pipeline to modify.
        self.removes_escapes = hasattr(tokenizer, "backend_tokenizer")
        if self.removes_escapes:
            self._add_escape_removal(tokenizer.backend_tokenizer)
        self.encode("")  # the first call resets padding and truncation, which is not thread-safe

    def _add_escape_removal(self, backend: Any) -> None:
        steps = [normalizers.Replace(_ESCAPE, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if self._normalized_markers:
            splits = [pre_tokenizers.Split(_NORMALIZED_ESCAPE, "removed"), backend.pre_tokenizer]
            backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in splits if s is not None])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self.removes_escapes or unescape(text) == text:
            return list(
                self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            )
        pieces = re.split(f"{_ESCAPE}|{_NORMALIZED_ESCAPE}", text)
        ids = [token_id for piece in pieces for token_id in self.encode(piece, False)]
        if add_special_tokens:
            return list(self._tokenizer.build_inputs_with_special_tokens(ids))
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Skips ids that have an embedding but no token."""
        known = [n for n in token_ids if n < self._vocabulary_size or n in self._added_ids]
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def find(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.convert_tokens_to_ids(token)
        known = token_id is not None and self._tokenizer.convert_ids_to_tokens(token_id) == token
        return token_id if known else None

    def require(self, token: str) -> int:
        token_id = self.find(token)
        if token_id is None:
            raise ModelError(f"The tokenizer has no {token}: use the one from the same checkpoint.")
        return token_id

    def escape(self, texts: Sequence[str], is_marker: Callable[[str], bool]) -> list[str]:
        """Escapes image tags and markers, so that `encode` treats them as ordinary text.

        The texts are searched as one string, because a template may concatenate them.
        """
        if _NONCHARACTER_PAIR.search("".join(texts)):  # could hide a marker, or cut the prompt
            texts = [_NONCHARACTERS.sub("", text) for text in texts]
        escapes = {
            match.start(): _NORMALIZED_ESCAPE if match[1] in self._normalized_markers else _ESCAPE
            for match in self._candidates.finditer("".join(texts))
            if self._image_tag.fullmatch(match[1]) or is_marker(match[1])
        }
        if not escapes:
            return list(texts)
        starts = list(escapes)
        escaped = []
        offset = 0
        for text in texts:
            inside = starts[bisect_left(starts, offset) : bisect_left(starts, offset + len(text))]
            pieces = []
            done = 0
            for start in inside:
                end = start - offset + 1  # after the marker's first character
                pieces.append(text[done:end] + escapes[start])
                done = end
            escaped.append("".join(pieces) + text[done:])
            offset += len(text)
        return escaped


def _without_markup(
    special_ids: frozenset[int], tokenizer: Any, image_tag: re.Pattern[str]
) -> frozenset[int]:
    """Keeps the control tokens: those of turns, roles, padding and images, and unused ones."""
    declared = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
    template = str(getattr(tokenizer, "chat_template", None) or "")
    tokens = {n: str(tokenizer.convert_ids_to_tokens(n)) for n in special_ids}
    end_tags = {token for token in tokens.values() if token.startswith("</")}
    elements = end_tags | {tag.replace("/", "", 1) for tag in end_tags}

    def is_control(token: str) -> bool:
        words = " ".join(re.findall("[a-z]+", token.lower()))
        return bool(
            token in declared
            or image_tag.fullmatch(token)
            or _CONTROL_NAME.fullmatch(words)
            # A template may also open the answer with markup, such as <think>.
            or (token in template and token not in elements)
        )

    return frozenset(token_id for token_id, token in tokens.items() if is_control(token))


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "").replace(_NORMALIZED_ESCAPE, "")
