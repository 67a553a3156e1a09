"""A miniature vLLM, and series made for it by the real `checkout` and `export`."""

import os
import shutil
import subprocess
import tarfile

import pytest

from vllm_overlay.cli import main
from vllm_overlay.series.record import RECORD_NAME

BASE_FILES = {
    "vllm/__init__.py": "",
    "vllm/_version.py": "__version__ = version = '1.0'\n",
    "vllm/a.py": "".join(f"a{i} = {i}\n" for i in range(30)),
    "vllm/b.py": "b = 'é'\n\x0c\nlast = 'no newline'",
    "vllm/gone.py": "gone = 1\n",
    "vllm/sub/c.py": "c = 1\n",
    "tests/test_a.py": "pass\n",
}
NEW_COMMITS = [
    {
        "vllm/a.py": BASE_FILES["vllm/a.py"]
        .replace("= 3\n", "= 33\n")
        .replace("a25 = 25\n", "")
    },
    {"vllm/b.py": "b = 'é'\n\x0c\nlast = 'still none'", "vllm/new.py": "new = 1\n"},
    {"vllm/gone.py": None, "vllm/new.py": "new = 2\n", "tests/test_a.py": "assert 1\n"},
]
OLD_COMMITS = [
    {"vllm/a.py": "old = 1\n", "vllm/sub/c.py": "c = 2\n", "vllm/old.py": "old\n"}
]


def write_files(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if text is None else path.write_text(text, encoding="utf-8")


def read_files(root):
    paths = (
        path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts
    )
    return {
        str(path.relative_to(root)): path.read_text(encoding="utf-8") for path in paths
    }


def sources(site):
    return {
        name: text for name, text in read_files(site).items() if name != RECORD_NAME
    }


def after(commits):
    """The installed files once these commits are applied."""
    files = dict(BASE_FILES)
    for commit in commits:
        files |= {
            name: text for name, text in commit.items() if name.startswith("vllm/")
        }
    return {name: text for name, text in files.items() if text is not None}


def git(repository, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@invalid"]
    command = ["git", "-C", repository, *identity, *arguments]
    return subprocess.run(
        command, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(repository, files, message="Change it\n\nWhy.\n\nUpstream-Status: Pending"):
    write_files(repository, files)
    git(repository, "add", "--all")
    git(repository, "commit", "--message", message)


def in_child(work):
    """The exit code of `work`, run in a fork."""
    if (pid := os.fork()) == 0:
        code = 99
        try:
            code = work()
        finally:
            os._exit(code)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def cli(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    write_files(folder / "vllm-1.0", BASE_FILES)
    with tarfile.open(folder / "vllm-1.0.tar.gz", "w:gz") as tar:
        tar.add(folder / "vllm-1.0", "vllm-1.0")
    return folder / "vllm-1.0.tar.gz"


def _make_series(folder, archive, commits):
    patches, checkout = folder / "patches", folder / "checkout"
    pin = 'version = "1.0"\ntag = "v1.0"\nsdist_sha256 = "unknown"\n'
    write_files(patches, {"pin.toml": pin, "series": ""})
    assert cli("checkout", checkout, "--from", archive, "--patches", patches) == 0
    for files in commits:
        commit(checkout, files)
    assert cli("export", checkout, "--patches", patches) == 0
    return patches


@pytest.fixture(scope="session")
def new(tmp_path_factory, archive):
    return _make_series(tmp_path_factory.mktemp("new"), archive, NEW_COMMITS)


@pytest.fixture(scope="session")
def old(tmp_path_factory, archive):
    return _make_series(tmp_path_factory.mktemp("old"), archive, OLD_COMMITS)


@pytest.fixture(scope="session")
def checkout_of_new(tmp_path_factory, archive, new):
    """For tests to copy, which is quicker than to build."""
    checkout = tmp_path_factory.mktemp("checkout")
    assert cli("checkout", checkout, "--from", archive, "--patches", new) == 0
    return checkout


@pytest.fixture
def patches(new, tmp_path):
    return shutil.copytree(new, tmp_path / "patches")


@pytest.fixture
def site(tmp_path):
    write_files(tmp_path / "site", BASE_FILES)
    return tmp_path / "site"


@pytest.fixture
def run(site, new):
    return lambda *args, patches=new: cli(*args, "--target", site, "--patches", patches)


@pytest.fixture
def refused(site, run, patches, capsys):
    """What `apply` says of `patches`. It must change nothing."""

    def apply():
        before = read_files(site)
        assert run("apply", patches=patches) == 2
        assert read_files(site) == before
        return capsys.readouterr().err

    return apply
