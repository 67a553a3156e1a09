"""Reads a file of JSON schemas."""

import json
from pathlib import Path
from typing import Any

from vllm_overlay.errors import OverlayError


def read_schemas(path: Path) -> list[dict[str, Any]]:
    """One a line, bare or under the key "schema". `#` or `//` begins a comment."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise OverlayError(f"Cannot read schemas from {path}: {error}") from error
    schemas = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith(("#", "//")):
            continue
        try:
            entry = json.loads(line)
        except ValueError as error:
            raise OverlayError(f"{path}:{number} is not JSON: {error}") from error
        schema = entry.get("schema", entry) if isinstance(entry, dict) else None
        if not isinstance(schema, dict):
            raise OverlayError(f"{path}:{number} must hold a schema, as a JSON object.")
        schemas.append(schema)
    if not schemas:
        raise OverlayError(f"{path} has no schemas. Put one JSON object on each line.")
    return schemas
