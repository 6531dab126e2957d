"""Makes text that holds a user's file names and ids safe to print."""

import unicodedata

MAX_NAME_LENGTH = 300
MAX_LINE_LENGTH = 2000
_JOINERS = "\u200c\u200d"  # parts of ordinary words in some scripts, and of emoji


def shortened(text: str, limit: int = MAX_NAME_LENGTH) -> str:
    """Cuts out the middle, since a path ends in its file name and a message in its fix."""
    if len(text) <= limit:
        return text
    kept = limit // 2 - 20  # with the note, the result is within the limit
    return f"{text[:kept]}[... {len(text) - 2 * kept:,} characters ...]{text[-kept:]}"


def one_line(text: object, limit: int = MAX_LINE_LENGTH) -> str:
    """Shortens, and escapes line breaks and whatever else a terminal would act on or hide."""
    return "".join(
        character if _is_shown(character) else ascii(character)[1:-1]
        for character in shortened(str(text), limit)
    )


def _is_shown(character: str) -> bool:
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in _JOINERS
