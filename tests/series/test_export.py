"""`export` writes the checkout's commits, and loses no one's work."""

import shlex
import shutil

import pytest

from tests.series.conftest import cli, commit, git, read_files, write_files
from vllm_overlay.series.listing import relist
from vllm_overlay.series.patches import read_series


def message(subject):
    return f"{subject}\n\nUpstream-Status: Pending"


@pytest.fixture
def mine(checkout_of_new, tmp_path):
    return shutil.copytree(checkout_of_new, tmp_path / "my checkout")


@pytest.fixture
def theirs(checkout_of_new, tmp_path):
    return shutil.copytree(checkout_of_new, tmp_path / "theirs")


@pytest.fixture
def export(mine, patches):
    return lambda *flags, dest=mine: cli("export", dest, "--patches", patches, *flags)


@pytest.fixture
def refusal(export, patches, capsys):
    def run(*flags):
        before = read_files(patches)
        assert export(*flags) == 2
        assert read_files(patches) == before
        return capsys.readouterr().err

    return run


def test_export_drops_the_patch_of_a_dropped_commit(export, mine, patches):
    git(mine, "reset", "--hard", "HEAD~")
    assert export() == 0
    names = (patches / "series").read_text().split()
    assert len(names) == 2
    assert sorted(path.name for path in patches.glob("*.patch")) == names


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (lambda x: commit(x, {"vllm/t.py": "t\n"}, message("Theirs")), "new: 0004"),
        (lambda x: git(x, "commit", "--amend", "-m", message("Change it")), "changed"),
        (lambda x: git(x, "reset", "--hard", "HEAD~"), "gone: 0003"),
    ],
    ids=["added", "reworded", "dropped"],
)
def test_a_teammates_work_is_kept_and_the_way_out_keeps_both(
    export, refusal, mine, theirs, patches, work, named
):
    work(theirs)
    assert export(dest=theirs) == 0
    their_patches = list(read_series(patches).texts.values())
    commit(mine, {"vllm/sub/c.py": "mine\n"}, message("Mine"))
    error = refusal()
    assert named in error

    [command] = [line for line in error.splitlines() if line.startswith("  git ")]
    git(mine, *shlex.split(command)[1:])
    assert export() == 0
    *kept, last = read_series(patches).texts.values()
    assert (kept, "+mine" in last) == (their_patches, True)


def test_force_mends_a_damaged_patch(export, refusal, patches, new):
    write_files(patches, {"0002-Change-it.patch": "<<<<<<< HEAD\n"})
    assert "--force" in refusal()
    assert export("--force") == 0
    assert read_files(patches) == read_files(new)


def test_a_patch_that_plain_git_wrote_is_no_change(export, mine, patches):
    git(mine, "format-patch", "--full-index", "-o", patches, "overlay-base")
    commit(mine, {"vllm/é.py": "mine\n"}, message("Mine"))
    assert export() == 0
    assert "vllm/é.py" in read_series(patches).changes


def test_unlisted_files_and_comments_are_kept(export, refusal, mine, patches):
    listing = "# Ours\n" + (patches / "series").read_text().replace("\n", " # why\n")
    parked = {"0009-Parked.patch": "parked", "0004-Mine.patch": "parked too"}
    write_files(patches, parked | {"series": listing})
    assert export() == 0
    assert read_files(patches).items() >= (parked | {"series": listing}).items()
    commit(mine, {"vllm/sub/c.py": "mine\n"}, message("Mine"))
    assert "0004-Mine.patch is not in `series`" in refusal("--force")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("1-a 2-b 3-c", "# top||# on a|1-a|# on b|2-b  # b too|3-c|# end"),
        ("1-n 2-b 3-a", "# top||1-n|# on b|2-b  # b too|# on a|3-a|# end"),
        ("1-a 2-c", "# top||# on a|1-a|# on b|# 2-b  # b too|2-c|# end"),
    ],
)
def test_a_comment_follows_its_patch(names, expected):
    text = "# top\n\n# on a\n1-a\n# on b\n2-b  # b too\n3-c\n# end"
    assert (
        relist(text, dict.fromkeys(names.split())) == expected.replace("|", "\n") + "\n"
    )


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: commit(x, {"vllm/a.py": "mine\n"}, "None"), "Upstream-Status"),
        (lambda x: git(x, "checkout", "HEAD~"), "is on no branch"),
        (lambda x: commit(x, {"vllm/a.py": "mine\r\n"}), "CR line endings"),
        (lambda x: commit(x, {"vllm/a.py": ""}, message("A\n\n---\nB")), "line '---'"),
    ],
)
def test_commits_that_the_patches_would_not_give_back_are_refused(
    refusal, mine, work, cause
):
    work(mine)
    assert cause in refusal("--force")


def test_a_checkout_of_another_vllm_is_refused(refusal, patches):
    pin = patches / "pin.toml"
    pin.write_text(pin.read_text().replace("1.0", "2.0"))
    assert "is based on vLLM v1.0, not v2.0" in refusal("--force")
