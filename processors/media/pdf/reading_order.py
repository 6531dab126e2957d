"""Puts a page's lines of text in reading order.

The order in which a PDF draws its text is usually right, and only it tells columns from table
cells. So it is kept, except that text comes after any text that is straight above it,
and that a header comes first and a footer last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_BLOCKS = 1000  # the work is quadratic, and such a page is a map or a drawing


class Line(NamedTuple):
    """Its coordinates grow to the right and downwards, as the text is read."""

    text: str  # with its line end, unless a word continues on the next line
    left: float
    top: float
    right: float
    bottom: float


def in_reading_order(lines: Sequence[Line]) -> str:
    blocks = _blocks(lines)
    order = _order(blocks) if 1 < len(blocks) <= _MAX_BLOCKS else range(len(blocks))
    return "".join(blocks[index].text for index in order).strip()


def _blocks(lines: Sequence[Line]) -> list[Line]:
    """Merges each run of lines that follow one another closely."""
    runs: list[list[Line]] = []
    for line in lines:
        if runs and _continues(runs[-1][-1], line):
            runs[-1].append(line)
        else:
            runs.append([line])
    return [
        Line("".join(texts), min(lefts), min(tops), max(rights), max(bottoms))
        for texts, lefts, tops, rights, bottoms in (zip(*run, strict=True) for run in runs)
    ]


def _continues(last: Line, line: Line) -> bool:
    if not last.text.endswith("\n"):
        return True
    height = last.bottom - last.top
    is_beside = line.left >= last.right - height and abs(line.top - last.top) < height
    is_under = line.left < last.right and last.left < line.right
    return is_beside or (is_under and last.top < line.top < last.bottom + height)


def _order(blocks: Sequence[Line]) -> list[int]:
    """A topological sort by "is straight above", whose ties go to the first that is drawn."""
    left, top, right, bottom = np.array([block[1:] for block in blocks]).T
    length = np.array([len(block.text) for block in blocks])
    count = len(blocks)
    # above[a, b]: a's middle is above b, and b's middle is below a. Line boxes may overlap.
    middle = (top + bottom) / 2
    above = (middle[:, None] < top) & (bottom[:, None] < middle)
    is_header = above.sum(axis=1) == count - 1
    is_footer = above.sum(axis=0) == count - 1
    overlaps = (left[:, None] < right) & (left < right[:, None])
    precedes = above & (overlaps | is_header[:, None] | is_footer)
    # The shorter text moves: a heading that is drawn last goes to its column, not the reverse.
    drawn = np.arange(count)
    followers = np.where(precedes & (length[:, None] < length), drawn, count)
    rank = np.minimum(drawn, followers.min(axis=1))
    waiting = precedes.sum(axis=0)
    order = []
    for _ in range(count):
        index = int(np.where(waiting == 0, rank, count).argmin())
        order.append(index)
        waiting -= precedes[index]
        waiting[index] = -1
    return order
