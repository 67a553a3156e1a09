"""Which part of the package may import which."""

import ast
import graphlib
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """Each module and what it imports, anywhere in its file, as tuples of names."""
    return [
        (path.relative_to(ROOT).with_suffix("").parts, tuple(name.split(".")))
        for path in ROOT.glob("vllm_overlay/**/*.py")
        for name in imported_by(path)
    ]


def among_siblings(imports):
    """An import counts between the two entries of the folder that holds both ends."""
    graph = defaultdict(set)
    for module, name in imports:
        for depth, (ours, theirs) in enumerate(zip(module, name)):
            if ours != theirs:
                if depth:
                    graph["/".join(module[1 : depth + 1])].add(
                        "/".join(name[1 : depth + 1])
                    )
                break
    return graph


def test_no_files_or_folders_form_a_cycle(imports):
    order = [*graphlib.TopologicalSorter(among_siblings(imports)).static_order()]
    assert order.index("plan") < order.index("scheduler") < order.index("extension")
    assert order.index("worker/graphs") < order.index("worker/turn")


def test_a_cycle_through_different_files_of_two_folders_is_found():
    imports = [
        (("vllm_overlay", "a", "x"), ("vllm_overlay", "b", "x", "f")),
        (("vllm_overlay", "b", "y"), ("vllm_overlay", "a", "y", "g")),
    ]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(among_siblings(imports)).prepare()


def test_the_scheduler_and_the_worker_share_only_records(imports):
    graph = among_siblings(imports)
    assert "worker" not in graph["scheduler"]
    assert "scheduler" not in graph["worker"]
    assert "plan" in graph["scheduler"] & graph["worker"]
    assert graph["plan"] == set()


def test_every_library_that_is_imported_is_declared(imports):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["vllm"]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    owners = packages_distributions()
    libraries = {name[0] for _, name in imports} - sys.stdlib_module_names
    undeclared = {
        library
        for library in libraries - {"vllm_overlay"}
        if declared.isdisjoint(map(canonicalize_name, owners[library]))
    }
    assert "xgrammar" in libraries
    assert undeclared == set()
