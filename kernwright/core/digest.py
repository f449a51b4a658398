"""Canonical JSON, and hashes of values and of the package's own code."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:length]


@cache
def package_digest() -> str:
    """Covers the whole package, so that no new folder can be missed."""
    package, content = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for pattern in ("*.py", "*.jinja", "*.[ch]") for path in package.rglob(pattern)):
        content.update(path.read_bytes())
    return content.hexdigest()[:16]
