"""The record of applied patches: what it takes to undo any series, however old.

It lies beside `vllm/`, and says what the files may be, never what they are. Format 1:

    {"format": 1, "vllm": VERSION,
     "files": {PATH: {"base": ORIGINAL TEXT or null, "patched": [GIT BLOB HASH, ...]}}}
"""

import json
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.change import is_package_path

RECORD_NAME = "vllm-overlay-record.json"
FORMAT = 1


@dataclass(frozen=True)
class RecordedFile:
    base: bytes | None  # None for a file that a patch adds
    patched: frozenset[str]  # More than one hash while a run is under way.


def read_record(root: Path, version: str) -> dict[str, RecordedFile]:
    """The files patched in `root`. A record left by another vLLM version is void."""
    path = root / RECORD_NAME
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise OverlayError(
                f"{path} has format {record['format']}, which a newer vllm-overlay "
                "wrote. Upgrade vllm-overlay."
            )
        if record["vllm"] != version:
            return {}
        if not all(map(is_package_path, record["files"])):
            raise ValueError("it names a file outside vllm/")
        return {
            name: RecordedFile(
                None if file["base"] is None else file["base"].encode(),
                frozenset(file["patched"]),
            )
            for name, file in record["files"].items()
        }
    except FileNotFoundError:
        return {}
    except PermissionError as error:
        raise OverlayError(
            f"This user cannot read {path}. Have its owner run `vllm-overlay apply`, "
            "which makes it as readable as vLLM."
        ) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OverlayError(
            f"{path} is damaged ({error}). Delete it and run the command again."
        ) from error


def encode_record(version: str, files: dict[str, RecordedFile]) -> bytes:
    entries = {
        name: {
            "base": None if file.base is None else file.base.decode(),
            "patched": sorted(file.patched),
        }
        for name, file in sorted(files.items())
    }
    return json.dumps({"format": FORMAT, "vllm": version, "files": entries}).encode()
