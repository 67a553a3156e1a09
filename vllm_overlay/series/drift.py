"""Finds changes to the vLLM code that the overlay relies on, patched or not.

`patches/watched` lists that code. docs/maintaining.md has its syntax.
"""

import ast
import difflib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.git import git
from vllm_overlay.series.patches import read_list

_PACKAGE = Path(__file__).parents[1]
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef

Definitions = dict[str, list[ast.stmt]]


# From the likeliest to break the overlay
CHANGES = "gone", "new signature", "new field", "changed"


class Drift(NamedTuple):
    name: str
    change: str  # one of CHANGES
    diff: str

    def size(self) -> int:
        return sum(line[0] in "+-" for line in self.diff.splitlines())


def read_watched(path: Path) -> list[str]:
    entries = read_list(path) if path.exists() else []
    for entry in entries:
        if not re.fullmatch(r"vllm(\.\w+)*:\w+(\.\w+|\.\*)?", entry):
            raise OverlayError(
                f"{path} lists {entry!r}, which is not like vllm.module:name, "
                "vllm.module:Class.member or vllm.module:Class.*."
            )
    return entries


@functools.cache
def names_in_package() -> set[str]:
    """Every attribute, method and keyword that the overlay's source names."""
    trees = (ast.parse(path.read_bytes()) for path in _PACKAGE.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    keys = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.keyword: "arg"}
    return {getattr(node, keys[type(node)]) for node in nodes if type(node) in keys}


def _definitions(body: list[ast.stmt]) -> Definitions:
    found: Definitions = {}
    for node in body:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            found.setdefault(node.name, []).append(node)
        for target in _targets(node):
            if isinstance(target, ast.Name):
                found.setdefault(target.id, []).append(node)
    return found


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    return [node.target] if isinstance(node, ast.AnnAssign) else []


def _members(cls: ast.ClassDef) -> Definitions:
    """With the statements that set each attribute of `self`."""
    found = _definitions(cls.body)
    for node in ast.walk(cls):
        for target in _targets(node):
            if (
                isinstance(target, ast.Attribute)
                and ast.unparse(target.value) == "self"
            ):
                assert isinstance(node, ast.stmt)
                found.setdefault(target.attr, []).append(node)
    return found


@functools.lru_cache(maxsize=8)  # Entries of one module are listed together.
def _parse(source: str) -> Definitions:
    return _definitions(ast.parse(source).body)


def watched_code(source: str, name: str) -> Definitions:
    """What an entry covers in its module, by name. Empty if it is not there."""
    module = _parse(source)
    name, _, member = name.partition(".")
    if name not in module:
        return {}
    found = {name: module[name]}
    if isinstance(cls := module[name][-1], ast.ClassDef):
        members = _members(cls)
        if member == "*":
            wanted = {k for k, v in members.items() if isinstance(v[0], ast.AnnAssign)}
        else:
            wanted = {member} if member else names_in_package() - {"__init__"}
        found = {f"{name}.{key}": members[key] for key in members if key in wanted}
        if not member:
            found[name] = [ast.Expr(ast.Tuple(cls.bases))]

    # With the module's functions and constants that it uses, such as its kernels.
    unread = list(found)
    while unread:
        for node in (n for part in found[unread.pop()] for n in ast.walk(part)):
            if (
                not isinstance(node, ast.Name)
                or node.id in found
                or node.id not in module
            ):
                continue
            if not isinstance(module[node.id][-1], ast.ClassDef):
                found[node.id] = module[node.id]
                unread.append(node.id)
    return found


def find_drift(repository: Path, old: str, new: str, watched: Path) -> list[Drift]:
    """Between two commits of unpatched vLLM. The worst comes first."""
    changed = git(repository, "diff", "--name-status", "--no-renames", old, new)
    statuses = dict(line.split("\t")[::-1] for line in changed.splitlines())

    @functools.cache
    def source(module: str, commit: str, status_if_absent: str) -> str:
        """Empty on both sides if the module has not changed."""
        stem = module.replace(".", "/")
        for path in f"{stem}.py", f"{stem}/__init__.py":
            if statuses.get(path, status_if_absent) != status_if_absent:
                return git(repository, "show", f"{commit}:{path}")
        return ""

    found: dict[str, Drift] = {}
    for entry in read_watched(watched):
        module, _, name = entry.partition(":")
        try:
            drifts = [
                *_compare(name, source(module, old, "A"), source(module, new, "D"))
            ]
        except SyntaxError as error:
            drifts = [Drift(name, "gone", f"This Python cannot parse it: {error}")]
        for drift in drifts:
            drift = drift._replace(name=f"{module}:{drift.name}")
            found.setdefault(drift.name, drift)
    return sorted(found.values(), key=lambda d: (CHANGES.index(d.change), -d.size()))


def _signatures(code: list[ast.stmt]) -> list[str]:
    """What a caller relies on, which leaves out annotations."""
    found = []
    for node in code:
        if isinstance(node, _FUNCTIONS):
            names = (arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg))
            found += [type(node).__name__, *names]
    return found


def _compare(entry: str, old_source: str, new_source: str) -> Iterator[Drift]:
    old, new = watched_code(old_source, entry), watched_code(new_source, entry)
    if old and not new:
        yield Drift(entry, "gone", "")
        return
    for name in old | new:
        # Parsed code, so that comments and layout make no difference.
        before, after = (
            "\n".join(map(ast.unparse, code.get(name, ()))).splitlines()
            for code in (old, new)
        )
        is_new_field = not before and entry.endswith("*") and "." in name
        if before != after and (before or is_new_field):
            lines = list(difflib.unified_diff(before, after, lineterm=""))[2:]
            change = "new field" if is_new_field else "changed" if after else "gone"
            if change == "changed" and _signatures(old[name]) != _signatures(new[name]):
                change = "new signature"
            yield Drift(name, change, "\n".join(lines))
