"""Rebases of a three-patch series, on releases that the tests make."""

import hashlib
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.series.conftest import (
    BASE_FILES,
    cli,
    commit,
    git,
    in_child,
    read_files,
    write_files,
)
from vllm_overlay.series.patches import read_pin, read_series

A = BASE_FILES["vllm/a.py"]
OUTCOME = re.compile(r"^ +\d +Change it +(to do|\w+)", re.MULTILINE)


class Project:
    def __init__(self, root, patches, checkout, capsys):
        self.root, self._capsys = root / "my project", capsys
        self.patches = shutil.copytree(patches, self.root / "patches")
        self.checkout, self.upstream = root / "checkout", root / "upstream"
        write_files(
            self.root,
            {
                "pyproject.toml": 'vllm = ["vllm==1.0"]\nother = "vllm==1.0.5"\r\n',
                "Dockerfile": "FROM vllm/vllm-openai:v1.0\n",
                "patches/watched": "",
            },
        )
        shutil.copytree(checkout, self.checkout)
        self.tip = git(self.checkout, "rev-parse", "HEAD")
        git(root, "init", self.upstream)
        commit(self.upstream, BASE_FILES)
        self.before = read_files(self.root)

    @property
    def _where(self):
        return "--patches", self.patches, "--checkout", self.checkout

    def release(self, files=()):
        version = {"vllm/_version.py": "__version__ = version = '2.0'\n"}
        commit(self.upstream, version | dict(files))
        git(self.upstream, "tag", "v2.0")
        return "2.0", "--from", self.upstream

    def rebase(self, *arguments):
        self._capsys.readouterr()
        status = cli("rebase", *arguments, *self._where)
        self.output = "".join(self._capsys.readouterr())
        return status, OUTCOME.findall(self.output)

    def assert_unchanged(self):
        assert read_files(self.root) == self.before

    def assert_moved(self):
        """The patches are the checkout's, and they apply to the new release."""
        assert read_pin(self.patches).version == "2.0"
        files = read_files(self.root)
        assert files["pyproject.toml"].count("vllm==2.0") == 1
        assert files["Dockerfile"] == "FROM vllm/vllm-openai:v2.0\n"
        assert {path.name for path in self.root.iterdir()} == {
            "patches",
            "pyproject.toml",
            "Dockerfile",
        }
        fresh = self.checkout.with_name("fresh")
        assert cli("checkout", fresh, "--from", self.upstream, *self._where[:2]) == 0
        assert read_files(fresh) == read_files(self.checkout)
        assert cli("export", self.checkout, *self._where[:2]) == 0
        assert read_files(self.root) == files


@pytest.fixture
def project(tmp_path, new, checkout_of_new, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Project(tmp_path, new, checkout_of_new, capsys)


CONFLICTING = {"vllm/a.py": A.replace("a3 = 3\n", "a3 = 4\n")}


@pytest.mark.parametrize(
    ("files", "outcome"),
    [
        ({"vllm/a.py": A.replace("a15 = 15\n", "a15 = 15\nmore = 1\n")}, "clean"),
        ({"vllm/a.py": A.replace("a5 = 5\n", "a5 = 55\n")}, "merged"),
        ({"vllm/a.py": None, "vllm/sub/moved.py": A}, "merged"),
        (
            {"vllm/a.py": A.replace("= 3\n", "= 33\n").replace("a25 = 25\n", "")},
            "upstream",
        ),
    ],
    ids=["clean", "nearby change", "renamed file", "upstreamed"],
)
def test_a_move_with_no_conflict(project, files, outcome):
    release, expected = project.release(files), (0, [outcome, "clean", "clean"])
    assert project.rebase(*release, "--dry-run") == expected
    project.assert_unchanged()
    assert git(project.checkout, "rev-parse", "HEAD") == project.tip

    assert project.rebase(*release) == expected
    project.assert_moved()
    assert len(read_series(project.patches).texts) == 3 - (outcome == "upstream")
    assert "a3 = 33\n" in "".join(read_files(project.checkout).values())


def test_groups_move_with_their_patches_and_a_fix_takes_its_test_along(project):
    for group, files in [
        ("fixes", {"vllm/sub/c.py": "c = 2\n", "tests/test_c.py": "pass\n"}),
        ("fixes", {"vllm/d.py": "d = 1\n", "tests/test_d.py": "pass\n"}),
        ("seams", {"vllm/e.py": "e = 1\n"}),
    ]:
        message = f"Change it\n\nPatch-Group: {group}\nUpstream-Status: Pending"
        commit(project.checkout, files, message)
    assert cli("export", project.checkout, "--patches", project.patches) == 0
    release = project.release({"vllm/sub/c.py": "c = 2\n"})
    assert project.rebase(*release) == (0, ["clean"] * 3 + ["upstream"] + ["clean"] * 2)
    project.assert_moved()
    assert [x.name for x in project.checkout.glob("tests/test_[cd].py")] == [
        "test_d.py"
    ]
    fixes, seams = (project.patches / "series").read_text().split("\n\n")[1:]
    assert fixes == "# group: fixes\n0004-Change-it.patch"
    assert seams == "# group: seams\n0005-Change-it.patch\n"


@pytest.mark.parametrize("commits_it", [False, True])
def test_a_conflict_is_mended_and_continued(project, commits_it):
    release = project.release(CONFLICTING)
    assert project.rebase(*release, "--dry-run") == (1, ["conflict", "clean", "clean"])
    assert project.rebase(*release) == (1, ["conflict", "to do", "to do"])
    assert git(project.checkout, "status", "--short") == "UU vllm/a.py"
    assert project.rebase(*release)[0] == 2
    assert "under way" in project.output
    for _ in "unmended", "added with its markers":
        assert project.rebase("--continue")[0] == 2
        assert "first: vllm/a.py" in project.output
        git(project.checkout, "add", "vllm/a.py")
    project.assert_unchanged()

    write_files(project.checkout, {"vllm/a.py": A.replace("= 3\n", "= 34\n")})
    git(project.checkout, "add", "vllm/a.py")
    if commits_it:
        git(project.checkout, "commit", "--message", "wip")
    assert project.rebase("--continue") == (0, ["mended", "clean", "clean"])
    project.assert_moved()
    assert "+a3 = 34" in next(iter(read_series(project.patches).texts.values()))


def test_a_superseded_patch_is_dropped_and_the_rest_go_on(project):
    project.rebase(*project.release(CONFLICTING))
    git(project.checkout, "reset", "--hard")
    assert project.rebase("--continue") == (0, ["dropped", "clean", "clean"])
    project.assert_moved()


def test_another_branch_is_not_mistaken_for_a_mended_patch(project):
    project.rebase(*project.release(CONFLICTING))
    git(project.checkout, "checkout", "--force", "overlay")
    assert project.rebase("--continue")[0] == 2
    assert "HEAD has left the rebase" in project.output
    project.assert_unchanged()


def test_an_abort_puts_everything_back(project):
    project.rebase(*project.release(CONFLICTING))
    assert project.rebase("--abort")[0] == 0
    project.assert_unchanged()
    assert git(project.checkout, "rev-parse", "HEAD") == project.tip
    assert git(project.checkout, "status", "--short", "--branch") == "## overlay"
    assert project.rebase("--continue")[0] == 2
    assert "No rebase is under way" in project.output


@pytest.fixture
def sdist(project, tmp_path, monkeypatch):
    """Release 2.0, on an index of its own."""
    project.release({"PKG-INFO": "Version: 2.0\n"})
    path = tmp_path / "vllm-2.0.tar.gz"
    git(project.upstream, "archive", "--prefix=vllm-2.0/", "--output", path, "v2.0")
    write_files(tmp_path, {"index/vllm/index.html": f'<a href="{path.as_uri()}">x</a>'})
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    return path


def test_a_release_from_the_index_is_pinned_by_its_hash(project, sdist):
    assert project.rebase("v2.0") == (0, ["clean"] * 3)
    project.assert_moved()
    digest = hashlib.sha256(sdist.read_bytes()).hexdigest()
    assert read_pin(project.patches).sdist_sha256 == digest


def test_bad_input_changes_nothing(project, sdist):
    for arguments, message in [
        (["3.0"], "no sdist of vllm 3.0"),
        (["3.0", "--from", project.upstream], "v3.0"),
        (["3.0", "--from", sdist], "holds vLLM 2.0, not 3.0"),
        (["../2.0"], "is not a version"),
        (["2.0", "--sha256", "0" * 64], "has sha256"),
        (["2.0", "--from", sdist, "--sha256", "0" * 64], "has sha256"),
    ]:
        assert project.rebase(*arguments)[0] == 2
        assert message in project.output
    write_files(project.checkout, {"vllm/a.py": "mine\n"})
    assert project.rebase("2.0")[0] == 2
    assert "uncommitted changes" in project.output
    assert read_files(project.checkout)["vllm/a.py"] == "mine\n"
    project.assert_unchanged()


def test_comments_and_unlisted_files_survive_a_move(project):
    ours = {
        name: "# Ours\n"
        + (project.patches / name).read_text().replace("\n", " # why\n")
        for name in ("series", "pin.toml")
    } | {"0009-Parked.patch": "parked"}
    write_files(project.patches, ours)
    assert project.rebase(*project.release())[0] == 0
    ours["pin.toml"] = ours["pin.toml"].replace("1.0", "2.0").replace("unknown", "")
    assert read_files(project.patches).items() >= ours.items()


def test_a_patch_that_arrives_during_a_conflict_is_not_lost(
    project, checkout_of_new, tmp_path
):
    project.rebase(*project.release(CONFLICTING))
    theirs = shutil.copytree(checkout_of_new, tmp_path / "theirs")
    commit(theirs, {"vllm/theirs.py": "t = 1\n"})
    assert cli("export", theirs, "--patches", project.patches) == 0
    project.before = read_files(project.root)
    git(project.checkout, "reset", "--hard")
    assert project.rebase("--continue")[0] == 2
    assert "new: 0004" in project.output
    project.assert_unchanged()
    assert project.rebase("--abort")[0] == 0


def test_a_fault_in_watched_stops_a_move_before_it_begins(project):
    write_files(project.patches, {"watched": "vllm.a.a1\n"})
    assert project.rebase(*project.release()) == (2, [])
    assert "'vllm.a.a1', which is not like" in project.output


def test_the_summary_is_short_and_ranked_and_a_failed_import_fails(project):
    write_files(
        project.patches, {"watched": "".join(f"vllm.a:a{i}\n" for i in range(30))}
    )
    changed = re.sub(r"(?m)^(a(7|8|9|1\d|20|21) = )", r"\1-", A)
    release = project.release(
        {"vllm/a.py": "import vllm.absent\n" + changed.replace("a29 = 29\n", "")}
    )
    for flags in ["--dry-run"], []:
        assert project.rebase(*release, *flags)[0] == 1
        summary = project.output[project.output.index("To look at") :].splitlines()
        assert summary[:3] == [
            "To look at, worst first: 1 import error, 1 gone, 15 changed.",
            "  import error: vllm/a.py:1: ModuleNotFoundError: No module named "
            "'vllm.absent'",
            "  gone: vllm.a:a29",
        ]
        assert len(summary) < 20
        details = Path(re.search(r" is in (.*)", project.output)[1]).read_text()
        assert "-a21 = 21\n+a21 = -21" in details
        assert "+a21" not in project.output
    project.assert_moved()


def _keep_each_state(folders, store):
    """Copy what a kill would leave, before each command and rename. For a fork only."""
    seen = set()

    def keep(event, args):
        if event not in ("subprocess.Popen", "os.rename"):
            return
        paths = [path for folder in folders for path in folder.rglob("*")]
        # These are only ever added to, or are git's caches.
        paths = [p for p in paths if not {"objects", "logs", "index"} & set(p.parts)]
        if (
            state := frozenset((p, p.is_file() and p.read_bytes()) for p in paths)
        ) not in seen:
            seen.add(state)
            for folder in folders:
                shutil.copytree(folder, store / str(len(seen)) / folder.name)

    sys.addaudithook(keep)


def test_a_kill_at_any_point_leaves_whole_patches_and_can_be_continued(
    project, tmp_path
):
    release = project.release({"vllm/a.py": A.replace("a5 = 5\n", "a5 = 55\n")})
    folders, store = (project.root, project.checkout), tmp_path / "states"
    shutil.rmtree(project.checkout / ".git/hooks", ignore_errors=True)  # Less to copy
    old = read_files(project.patches)
    assert (
        in_child(
            lambda: _keep_each_state(folders, store) or project.rebase(*release)[0]
        )()
        == 0
    )
    project.assert_moved()
    moved, seen = read_files(project.root), []
    new = read_files(project.patches)
    for state in store.iterdir():
        for folder in folders:
            shutil.rmtree(folder)
            (state / folder.name).rename(folder)
        seen.append(read_files(project.patches))
        if project.rebase("--continue")[0] and read_files(project.patches) == old:
            assert project.rebase(*release)[0] == 0, project.output
        assert read_files(project.root) == moved
    # Between two renames the folder is missing, and never mixed.
    assert all(files in (old, new, {}) for files in seen)
    assert min(seen.count(old), seen.count(new)) > 1
