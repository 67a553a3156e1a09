"""Finds out whether the overlay imports on a checkout of vLLM.

It runs this module as a script, in a Python whose working folder is the checkout.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]


class ImportFailure(NamedTuple):
    error: str
    place: str  # FILE:LINE
    traceback: str


def overlay_modules() -> list[str]:
    """`host` comes last, because importing it changes torch and vLLM."""
    paths = (path.relative_to(_PACKAGE.parent) for path in _PACKAGE.rglob("[!_]*.py"))
    return [module_name(p) for p in sorted(paths, key=lambda p: ("host" in p.parts, p))]


def module_name(path: Path) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def find_import_failures(checkout: Path, modules: list[str]) -> list[ImportFailure]:
    """One for each cause, however many modules it stops."""
    # With no GPU in sight, vLLM needs none of its compiled extensions.
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (checkout, _PACKAGE.parent))),
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_OVERLAY": "0",
    }
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-B", "-m", __name__, answer.name, *modules]
        result = subprocess.run(
            command, cwd=checkout, env=env, capture_output=True, errors="replace"
        )
        if found := answer.read():
            return [*map(ImportFailure._make, json.loads(found))]
    error = f"Python ended with status {result.returncode}"
    return [ImportFailure(error, "while importing", result.stderr)]


def _describe(error: BaseException) -> ImportFailure:
    roots = Path.cwd(), _PACKAGE.parent
    frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno))
    places = [
        f"{Path(name).relative_to(root)}:{line}"
        for name, line in frames[1:]  # The first is `_import_all`.
        for root, package in zip(roots, ("vllm", _PACKAGE.name))
        if Path(name).is_relative_to(root / package)
    ]
    line = f"{type(error).__name__}: {error}".splitlines()[0]
    return ImportFailure(
        line.replace(f"{Path.cwd()}/", ""),
        places[-1] if places else "while importing",
        "".join(traceback.format_exception(error)),
    )


def _import_all(answer: str, *modules: str) -> None:
    failures: dict[tuple[str, str], ImportFailure] = {}
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            failure = _describe(error)
            failures.setdefault((failure.error, failure.place), failure)
    Path(answer).write_text(json.dumps(list(failures.values())))


if __name__ == "__main__":
    _import_all(*sys.argv[1:])
