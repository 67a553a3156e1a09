import hashlib
import shutil

import pytest

from tests.series.conftest import (
    BASE_FILES,
    NEW_COMMITS,
    after,
    cli,
    commit,
    git,
    read_files,
    write_files,
)
from vllm_overlay.series.patches import bundled_directory


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "my checkout"


@pytest.fixture
def build(dest, archive, patches):
    def run(dest=dest, source=archive, patches=patches):
        return cli(
            "checkout", dest, "--patches", patches, *["--from", source] * bool(source)
        )

    return run


def test_every_source_gives_the_same_commits(
    build, dest, tmp_path, archive, monkeypatch
):
    clone = tmp_path / "clone"
    git(tmp_path, "init", clone)
    commit(clone, BASE_FILES)
    git(clone, "tag", "v1.0")
    commit(clone, {"vllm/a.py": "later\n"})
    zipped = shutil.make_archive(tmp_path / "vllm", "zip", archive.parent, "vllm-1.0")

    assert build() == 0
    assert read_files(dest) == after(NEW_COMMITS) | {"tests/test_a.py": "assert 1\n"}
    assert git(dest, "rev-list", "--count", "HEAD") == str(1 + len(NEW_COMMITS))
    (tmp_path / "config").write_text(
        "[core]\nautocrlf = true\n[commit]\ngpgsign = true\n"
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    for index, source in enumerate([clone, clone.as_uri(), zipped]):
        assert build(tmp_path / str(index), source) == 0
        assert git(tmp_path / str(index), "rev-parse", "HEAD") == git(
            dest, "rev-parse", "HEAD"
        )


def test_export_after_checkout_changes_no_byte(build, dest, patches, new):
    build()
    assert cli("export", dest, "--patches", patches) == 0
    assert read_files(patches) == read_files(new)


def test_a_checkout_follows_the_series_and_keeps_untracked_files(build, dest, old):
    build(patches=old)
    write_files(dest, {"notes.txt": "mine"})
    assert build() == 0
    assert read_files(dest)["vllm/new.py"] == "new = 2\n"
    assert read_files(dest)["notes.txt"] == "mine"


def _commit_then_look_away(dest):
    commit(dest, {"vllm/a.py": "mine\n"})
    git(dest, "checkout", "--detach", "HEAD~")


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (
            lambda dest: write_files(dest, {"vllm/a.py": "mine\n"}),
            "uncommitted changes",
        ),
        (lambda dest: commit(dest, {"vllm/a.py": "mine\n"}), "not in patches/"),
        (_commit_then_look_away, "not in patches/"),
        (
            lambda dest: write_files(dest, {"vllm/new.py": "mine\n"}),
            "would be overwritten",
        ),
        (lambda dest: shutil.rmtree(dest / ".git"), "is not a checkout"),
    ],
)
def test_work_in_the_destination_is_never_discarded(
    build, dest, old, capsys, work, message
):
    build(patches=old)
    work(dest)
    before = read_files(dest)
    assert build() == 2
    assert message in capsys.readouterr().err
    assert read_files(dest) == before


def test_a_bad_source_leaves_nothing(build, dest, tmp_path, capsys):
    write_files(tmp_path / "other", BASE_FILES | {"vllm/a.py": "other\n"})
    other = shutil.make_archive(tmp_path / "other", "gztar", tmp_path / "other")
    (tmp_path / "text.tar.gz").write_text("not an archive")
    for source, message in [
        (other, "vllm/a.py differ"),
        (tmp_path / "text.tar.gz", "Cannot unpack"),
        (tmp_path / "missing", "`git fetch` failed"),
    ]:
        assert build(source=source) == 2
        assert message in capsys.readouterr().err
        assert not dest.exists()


def test_the_sdist_comes_from_the_users_index_and_is_checksummed(
    build, archive, patches, tmp_path, monkeypatch, capsys
):
    write_files(
        tmp_path, {"index/vllm/index.html": f'<a href="{archive.as_uri()}">sdist</a>'}
    )
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert build(source=None) == 2
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    assert f"has sha256 {digest}" in capsys.readouterr().err

    pin = patches / "pin.toml"
    pin.write_text(pin.read_text().replace("unknown", digest))
    assert build(source=None) == 0


def test_a_patch_that_leaves_the_checkout_is_named(build, dest, patches, new, capsys):
    build()
    commit(dest, {"vllm/a.py": "mine\n"}, "Mine\n\nUpstream-Status: Pending")
    assert cli("export", dest, "--patches", patches) == 0
    mine = git(dest, "log", "-1", "--format=%h %s")
    assert build(patches=new) == 0
    assert f"brings it back: {mine}\n" in capsys.readouterr().out


def test_the_real_series_gives_a_checkout_that_exports_it_again(dest, tmp_path):
    """tests/release imports vLLM from such a checkout."""
    assert cli("checkout", dest) == 0
    assert git(dest, "status", "--porcelain") == ""
    assert cli("status", "--target", dest) == 0
    assert list(dest.glob("vllm/_C*.so"))
    patches = shutil.copytree(bundled_directory(), tmp_path / "patches")
    assert cli("export", dest, "--patches", patches) == 0
    assert read_files(patches) == read_files(bundled_directory())
