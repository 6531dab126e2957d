"""API keys. Only their hashes are kept, so they are in none of Ray's records."""

import hashlib
import hmac
import os
from collections.abc import Iterable

_VARIABLES = ("FOVEATE_API_KEY", "VLLM_API_KEY")


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {_digest(key.encode()) for key in keys}
        self.add_from_environment()

    def add_from_environment(self) -> None:
        for name in _VARIABLES:
            if (key := os.environ.get(name)) is not None:
                if not key.strip():  # a secret that was not filled in must not open the server
                    raise ValueError(f"{name} is set, but empty: give it a key, or unset it.")
                self._digests.add(_digest(key.strip().encode()))

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def is_authorized(self, authorization: str) -> bool:
        """Takes the header's value. The time does not depend on which key, or how much, matches."""
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return not self.required or (matches > 0 and scheme.lower() == "bearer")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
