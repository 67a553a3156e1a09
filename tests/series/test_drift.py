"""`rebase` shows what changed in the watched code, and the list is complete."""

import ast
import importlib
import inspect
import sys
from pathlib import Path

import pytest

import vllm_overlay
from tests.series.conftest import commit, git
from tests.support.drafters import drafting_engine
from tests.support.engine import run_jobs
from tests.support.grammars import guided
from tests.support.mixes import random_mix
from vllm_overlay.series.drift import find_drift, watched_code
from vllm_overlay.series.patches import bundled_directory, read_list

PACKAGE = Path(vllm_overlay.__file__).parent
OLD = """
def _kernel(x):
    return x + 1
def launch(x):
    return _kernel(x)  # a comment
def removed(): ...
def resigned(x): ...
def unwatched(): return 1
class Runner:
    def __init__(self):
        self.req_states = []
        self.of_no_use_to_us = 1
    def sample_tokens(self): return 1
    def never_named_by_us(self): return 1
class Params:
    seed: int = 0
"""
NEW = (
    OLD.replace("1", "2")
    .replace("a comment", "another")
    .replace("[]", "{}")
    .replace("def removed(): ...", "")
    .replace("def resigned(x)", "def resigned(x, y)")
    + "    novelty: bool = False\n"
)


def test_only_changes_to_watched_code_are_reported(tmp_path):
    git(tmp_path, "init")
    for text in OLD, NEW:
        commit(tmp_path, {"vllm/m.py": text})
    entries = [
        "# a comment",
        "",
        *(
            f"vllm.m:{n} "
            for n in ["launch", "removed", "resigned", "Runner", "Params.*"]
        ),
    ]
    (tmp_path / "watched").write_bytes("\r\n".join(entries).encode("utf-8-sig"))
    found = find_drift(tmp_path, "HEAD~", "HEAD", tmp_path / "watched")
    assert [(drift.name[7:], drift.change) for drift in found] == [
        ("removed", "gone"),
        ("resigned", "new signature"),
        ("Params.novelty", "new field"),
        ("_kernel", "changed"),
        ("Runner.sample_tokens", "changed"),
        ("Runner.req_states", "changed"),
    ]
    assert "-    return x + 1\n+    return x + 2" in found[3].diff


@pytest.fixture(scope="module")
def covered():
    """The names that the list covers in the installed vLLM."""
    root, names = Path(importlib.util.find_spec("vllm").origin).parents[1], set()
    for entry in read_list(bundled_directory() / "watched"):
        module, _, name = entry.partition(":")
        path = root / module.replace(".", "/")
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        code = watched_code(path.read_text(), name)
        assert code, f"patches/watched: vLLM has no {entry}"
        names |= {f"{module}:{key}" for key in code}
    return names


def _imported_from_vllm(llm):
    """Where each class and function that the package imports is defined."""
    found = set()
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name == "host":  # Its tests fail on any drift that matters.
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm":
                for alias in node.names:
                    value = getattr(
                        importlib.import_module(node.module), alias.name, None
                    )
                    if inspect.isclass(value) or inspect.isfunction(value):
                        bases = getattr(value, "__mro__", [value])
                        found |= {f"{b.__module__}:{b.__name__}" for b in bases}
                    elif alias.name.isupper():
                        found.add(f"{node.module}:{alias.name}")
    return {name for name in found if name.startswith("vllm.")}


CALLED = set()


def note_calls_into_vllm():
    def note(frame, event, arg):
        if event != "call":
            return
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        caller = frame.f_back.f_globals.get("__name__", "")
        is_ours = caller.startswith("vllm_overlay.") and ".host" not in caller
        if (
            is_ours
            and module.startswith("vllm.")
            and "<" not in name
            and "__" not in name
        ):
            CALLED.add(f"{module}:{name}")

    sys.setprofile(note)


def _calls(llm, jobs):
    run_jobs(llm, jobs)
    sys.setprofile(None)
    return CALLED


def test_all_that_the_overlay_imports_or_calls_is_watched(models, covered):
    options = dict(steps=2, max_num_seqs=2, before=note_calls_into_vllm)
    with drafting_engine(models, "ngram", **options) as engine:
        called = engine.call(_calls, [*random_mix(0, 2), guided({"choice": ["ab"]})])
        imported = engine.call(_imported_from_vllm)
    assert len(called) > 50
    missing = sorted((called | imported) - covered)
    assert not missing, "Add to patches/watched:\n" + "\n".join(missing)
