"""Stores the digests of a part's images in its Parquet metadata, so that no column is added."""

import json

import pyarrow as pa

from foveate.cluster.data.columns import IMAGE_DIGEST_COLUMN

_METADATA_KEY = b"foveate.image_digests"  # a JSON list, with a digest or null for each row


def digests_to_metadata(table: pa.Table) -> pa.Table:
    """Converts a table to the form that is written."""
    if IMAGE_DIGEST_COLUMN not in table.column_names:
        return table
    digests = json.dumps(table[IMAGE_DIGEST_COLUMN].to_pylist(), separators=(",", ":"))
    metadata = (table.schema.metadata or {}) | {_METADATA_KEY: digests}
    return table.drop_columns(IMAGE_DIGEST_COLUMN).replace_schema_metadata(metadata)


def digests_from_metadata(table: pa.Table) -> pa.Table:
    """Adds the column of digests to a table that was read."""
    digests = json.loads((table.schema.metadata or {}).get(_METADATA_KEY, "[]"))
    if len(digests) != len(table):  # an earlier release wrote the part, or rows were removed
        digests = [None] * len(table)
    return table.append_column(IMAGE_DIGEST_COLUMN, pa.array(digests, pa.string()))
