"""Resumes a job whose input has moved, and tells that from another input with the same names."""

from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from foveate.cluster.batch.output.folder import read_part
from foveate.cluster.batch.planning.anti_join import Match
from foveate.cluster.batch.planning.scan import Chunk
from foveate.cluster.batch.sources.base import IMAGES, Unit
from foveate.cluster.batch.sources.listing import Listing
from foveate.cluster.batch.sources.reader import Reader
from foveate.cluster.batch.tasks import load
from foveate.cluster.data.columns import IMAGE_DIGEST_COLUMN
from foveate.cluster.data.digests import images_digest
from foveate.cluster.data.fetching import load_source
from foveate.cluster.storage import Location
from foveate.processors.media.pages import Page
from foveate.processors.media.sources import ImageLimits


class InputRoots:
    """The folders of this run's inputs, and of the last run's."""

    def __init__(
        self, stored: Mapping[str, Any] | None, given: Mapping[str, Any], listing: Listing
    ) -> None:
        self._roots = listing.roots
        last = stored or given
        self.last_image_root = last["image_root"] and Location.parse(last["image_root"])
        is_retyped = bool(set(last["inputs"]) - set(given["inputs"]))
        # By each root of the last run, what its ids start with.
        self._last = {Location.parse(url): start for url, start in last.get("id_roots", {}).items()}
        if is_retyped and not self._last:  # the first release recorded only the inputs
            for text, depth in zip(last["inputs"], listing.depths, strict=False):
                root = Location.parse(text)
                root = root.at(root.path.rsplit("/", depth)[0])
                self._last[root] = str(root)
        gone = [root for root in self._last if root not in self._roots]
        new = [root for root in self._roots if root not in self._last]
        self._origins = dict(zip(new, gone, strict=False))  # where each new root may have been
        self.moved_id_roots = {str(new): self._last[old] for new, old in self._origins.items()}
        self.id_roots = {str(root): start for root, start in self._last.items()}
        self.have_changed = is_retyped or bool(gone) or last["image_root"] != given["image_root"]

    def recorded(self, id_roots: Mapping[str, str]) -> dict[str, str]:
        return {root.url: id_roots.get(str(root), str(root)) for root in self._roots}

    def last_unit(self, unit: Unit) -> Unit:
        """The same file under the last run's root."""
        root = self._origins.get(unit.root, unit.root)
        path = unit.file and root.path + unit.file.path.removeprefix(unit.root.path)
        return Unit(root, root.at(path) if path else None)


def has_other_images(
    roots: InputRoots, reader: Reader, chunk: Chunk, match: Match, output: Location
) -> bool:
    """Whether a finished row's images differ from those that were answered, as far as is known."""
    unit = chunk.unit
    table = load(chunk.table).slice(match.row - chunk.first, 1)
    part = read_part(output, match.part)
    answered = part.filter(pc.equal(part["id"], match.id))
    last = roots.last_unit(unit)
    is_at_its_path = match.id.startswith(str(unit.root) + "/")
    if is_at_its_path and (reader.has_contents or IMAGES in table.column_names):
        return False
    (row,) = reader.rows(unit, table)
    files = [image.document if isinstance(image, Page) else image for image in row.images]
    if reader.has_contents:  # with an id column, the rows may have been in another order
        before = [] if reader.roles.ids else next(reader.rows(last, table)).images
    elif last.file is None or IMAGES in table.column_names:
        before = [str(url).replace(unit.root.path, last.root.path, 1) for url in files]
    else:
        (before,) = reader.references(answered, roots.last_image_root or last.file.parent)
    if before == files:
        return False
    # The first release stored no digests.
    expected = answered[IMAGE_DIGEST_COLUMN][0].as_py() or _digest(before)
    return expected is not None and _digest(row.images) not in (expected, None)


def _digest(images: list[Any]) -> str | None:
    sources = [load_source(image) for image in images]
    if not sources or None in sources:
        return None
    return images_digest(sources, ImageLimits().max_bytes)
