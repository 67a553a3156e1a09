"""Replays the series onto another vLLM, with git's three-way merge.

The work is on a detached HEAD, and its progress in a file under `.git`. Nothing else
changes until the last patch is through, so a run can be killed at any point.
"""

import dataclasses
import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.checkout import BRANCH
from vllm_overlay.series.export import (
    changes_since_saved,
    format_series,
    require_room,
    write_series,
)
from vllm_overlay.series.files import locked, replace_files
from vllm_overlay.series.git import BASE_REF, REBASE_STATE, SAVED_REF, git, succeeds
from vllm_overlay.series.patches import Pin, read_series, read_text

_NEXT_BASE_REF = "refs/overlay/next-base"
_PICK = "cherry-pick", "--no-commit", "--strategy-option=find-renames"
CONFLICT = "conflict"


class Row(NamedTuple):
    subject: str
    outcome: str
    files: list[str]  # that were in conflict


@dataclass
class Rebase:
    checkout: Path
    old_version: str
    pin: Pin
    old_base: str
    new_base: str
    commits: list[str]
    head: str  # after the last patch that is through
    rows: list[Row] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)  # of the patch after those
    is_saving: bool = False

    @classmethod
    def begin(cls, checkout: Path, old_version: str, pin: Pin, base: Path) -> "Rebase":
        """`base` is a repository whose HEAD is the new vLLM."""
        git(
            checkout,
            "fetch",
            "--quiet",
            "--no-tags",
            str(base),
            f"+HEAD:{_NEXT_BASE_REF}",
        )
        old, new = git(checkout, "rev-parse", BASE_REF, _NEXT_BASE_REF).split()
        commits = git(checkout, "rev-list", "--reverse", f"{old}..{BRANCH}").split()
        rebase = cls(checkout, old_version, pin, old, new, commits, new)
        rebase._note()
        return rebase

    @classmethod
    def load(cls, checkout: Path) -> "Rebase":
        if not (checkout / REBASE_STATE).exists():
            raise OverlayError(f"No rebase is under way in {checkout}.")
        state = json.loads((checkout / REBASE_STATE).read_text())
        state |= {"pin": Pin(**state["pin"]), "rows": [*map(Row._make, state["rows"])]}
        return cls(checkout, **state)

    def _note(self) -> None:
        state = dataclasses.asdict(self)
        path = state.pop("checkout") / REBASE_STATE
        replace_files(path.parent, [(path, json.dumps(state).encode())])

    def _git(self, *arguments: str, stdin: str = "") -> str:
        return git(self.checkout, *arguments, stdin=stdin).strip()

    def table(self) -> list[Row]:
        left = [
            Row(self._subject(c), "to do", []) for c in self.commits[len(self.rows) :]
        ]
        if self.conflicts:
            left[0] = Row(left[0].subject, CONFLICT, self.conflicts)
        return self.rows + left

    def _subject(self, commit: str) -> str:
        return self._git("log", "-1", "--format=%s", commit)

    def replay(self) -> bool:
        """Go on until a conflict. Returns whether every patch is through."""
        if not (self.rows or self.conflicts):
            self._git("checkout", "--quiet", "--force", "--detach", self.head)
        elif self._git("rev-list", "-1", f"HEAD..{self.head}"):
            raise OverlayError(
                f"HEAD has left the rebase. In {self.checkout}, run "
                f"`git checkout {self.head[:12]}`, or give up with --abort."
            )
        for commit in self.commits[len(self.rows) :]:
            if self.conflicts:
                self._require_mended()
            elif self._git("rev-parse", "HEAD") == self.head and not self._pick(commit):
                return False
            self._commit(commit, "mended" if self.conflicts else None)
        return True

    def replay_past_conflicts(self) -> None:
        """For a dry run. A patch wins its conflicts, for later ones to build on."""
        while not self.replay():
            commit = self.commits[len(self.rows)]
            self._git("reset", "--quiet", "--hard")
            succeeds(self.checkout, *_PICK, "--strategy-option=theirs", commit)
            self._git("add", "--update")
            self._commit(commit, CONFLICT)

    def _pick(self, commit: str) -> bool:
        self._git("reset", "--quiet", "--hard")  # A killed run may have left it begun.
        if succeeds(self.checkout, *_PICK, commit):
            return True
        if not (conflicts := self._unmerged()):
            self._git(*_PICK, commit)  # It was no conflict, so this raises git's error.
        self.conflicts = conflicts
        self._note()
        return False

    def _unmerged(self) -> list[str]:
        return self._git("diff", "--name-only", "--diff-filter=U").splitlines()

    def _require_mended(self) -> None:
        left = self._git("diff", "--name-only").splitlines() or [
            name
            for name in self.conflicts
            if (path := self.checkout / name).is_file()
            and re.search(rb"^(<{7}|>{7}) ", path.read_bytes(), re.MULTILINE)
        ]
        if left:
            raise OverlayError(
                f"Mend and `git add` these in {self.checkout} first: "
                f"{', '.join(dict.fromkeys(left))}"
            )

    def _commit(self, commit: str, outcome: str | None) -> None:
        """With whatever was staged or committed since the last patch."""
        self._git("reset", "--soft", self.head)
        if outcome is None and self._leaves_only_tests(commit):
            self._git("reset", "--quiet", "--hard")
        if not self._git("diff", "--cached", "--name-only"):
            outcome = {None: "upstream", "mended": "dropped"}.get(outcome, outcome)
        else:
            self._git("commit", "--quiet", "--no-verify", f"--reuse-message={commit}")
            is_same = self._patch_id("HEAD") == self._patch_id(commit)
            outcome = outcome or ("clean" if is_same else "merged")
        assert outcome
        self.rows.append(Row(self._subject(commit), outcome, self.conflicts))
        self.head, self.conflicts = self._git("rev-parse", "HEAD"), []
        self._note()

    def _leaves_only_tests(self, commit: str) -> bool:
        """Whether the new vLLM has all that `commit` does to the package."""
        changed = self._git("show", "--format=", "--name-only", commit, "--", "vllm")
        left = self._git("diff", "--cached", "--name-only", "--", ":!tests")
        return bool(changed) and not left

    def _patch_id(self, commit: str) -> list[str]:
        """It covers the changed lines and their context, but not their numbers."""
        diff = git(self.checkout, "show", "--format=", commit)
        return self._git("patch-id", "--stable", stdin=diff).split()[:1]

    def abort(self) -> None:
        if self.is_saving:
            raise OverlayError("The rebase is half saved. Finish it with --continue.")
        self._git("checkout", "--quiet", "--force", BRANCH)
        self.end()

    def save(self, patches: Path) -> None:
        """Swap in a whole new `patches/`. After a kill, running this again finishes."""
        series = format_series(self.checkout, self.pin, self.new_base)
        if not self.is_saving:
            require_room(patches, series)
            if changes := changes_since_saved(self.checkout, read_series(patches)):
                raise OverlayError(
                    f"{patches} has changed since the rebase began, and finishing "
                    "would undo that:\n" + "\n".join(changes) + "\nSet those changes "
                    "aside and --continue, or --abort and begin again."
                )
        self.is_saving = True
        self._note()
        staged, replaced = (
            patches.with_name(f".{patches.name}-{x}") for x in ("new", "old")
        )
        with locked(patches.parent):
            if not patches.exists():
                replaced.rename(patches)
            for leftover in staged, replaced:
                shutil.rmtree(leftover, ignore_errors=True)
            shutil.copytree(patches, staged, symlinks=True)
            write_series(staged, series)
            pin = self.pin.written_into(read_text(patches / "pin.toml"))
            replace_files(staged, [(staged / "pin.toml", pin.encode())])
            patches.rename(replaced)
            staged.rename(patches)
            replace_files(patches.parent, self._repinned(patches.parent))
            shutil.rmtree(replaced)
        self._git("checkout", "--quiet", "-B", BRANCH)
        self._git("update-ref", BASE_REF, self.new_base)
        self._git("update-ref", SAVED_REF, "HEAD")

    def _repinned(self, root: Path) -> list[tuple[Path, bytes]]:
        names = (
            rb"(vllm==|vllm-openai:v)"
            + re.escape(self.old_version.encode())
            + rb"(?![\w.])"
        )
        version = rb"\g<1>" + self.pin.version.encode()
        paths = filter(Path.exists, (root / "pyproject.toml", root / "Dockerfile"))
        return [(path, re.sub(names, version, path.read_bytes())) for path in paths]

    def end(self) -> None:
        self._git("update-ref", "-d", _NEXT_BASE_REF)
        (self.checkout / REBASE_STATE).unlink()
