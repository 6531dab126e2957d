"""Structured output in a batch job: writes typed Parquet columns to the folder `extracted`.

python examples/extract_columns.py [MODEL]
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pyarrow.parquet as pq
from pydantic import BaseModel, Field

IMAGES = Path(__file__).parent / "images"


class Facts(BaseModel, extra="forbid"):
    kind: Literal["receipt", "sign", "drawing"]
    has_text: bool
    people: int = Field(ge=0, le=99)


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    prompt = "What kind of image is this, does it have text, and how many people? Answer in JSON."
    job = [sys.executable, "-m", "foveate", "batch", str(IMAGES), "extracted"]
    job += ["--model", model, "--detail", "low", "--prompt", prompt]
    subprocess.run([*job, "--json-schema", json.dumps(Facts.model_json_schema())], check=True)
    for row in pq.read_table("extracted", columns=["id", *Facts.model_fields]).to_pylist():
        print(row)


if __name__ == "__main__":
    main(*sys.argv[1:])
