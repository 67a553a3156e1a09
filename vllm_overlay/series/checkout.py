"""Builds the pinned checkout: the base, and one commit per patch."""

import importlib.metadata
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.change import ABSENT
from vllm_overlay.series.git import BASE_REF, SAVED_REF, git, require_checkout
from vllm_overlay.series.patches import Pin, Series
from vllm_overlay.series.target import State, Target, read_status

BRANCH = "overlay"


def build_checkout(
    destination: Path,
    series: Series,
    source: str | None,
    only: Collection[str] | None = None,
) -> str:
    """Make `destination`, or bring it up to date. Returns the hash of its tree.

    `only` names the patches to take, if not all.
    """
    destination = destination.resolve()
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        _require_nothing_to_lose(destination, series.pin)
        _switch_to_series(destination, series, only)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        # Built aside, so that a failure leaves no half of a checkout.
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            repository = _commit_base(Path(scratch), series, source)
            _switch_to_series(repository, series, only)
            repository.rename(destination)
    return git(destination, "rev-parse", "HEAD^{tree}").strip()


def borrow_wheel_files(destination: Path, version: str, base: str = BASE_REF) -> bool:
    """Link in what only the installed wheel has, such as compiled extensions.

    False unless the wheel is `version`, whose source is the commit `base`.
    """
    try:
        wheel = importlib.metadata.distribution("vllm")
    except importlib.metadata.PackageNotFoundError:
        return False
    if wheel.version.partition("+")[0] != version:
        return False
    tracked = set(git(destination, "ls-tree", "-rz", "--name-only", base).split("\0"))
    excluded = []
    for file in wheel.files or ():
        if file.parts[0] != "vllm" or file.suffix == ".pyc" or str(file) in tracked:
            continue
        link = destination / file
        if link.is_symlink():
            link.unlink()
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.locate())
            excluded.append(f"/{file}")
    exclude = destination / ".git" / "info" / "exclude"
    exclude.parent.mkdir(exist_ok=True)
    earlier = exclude.read_text().splitlines() if exclude.exists() else []
    exclude.write_text("".join(f"{x}\n" for x in dict.fromkeys(earlier + excluded)))
    return True


def _base_subject(pin: Pin) -> str:
    return f"vLLM {pin.tag}"


def require_base(destination: Path, pin: Pin) -> None:
    base = git(destination, "log", "-1", "--format=%s", BASE_REF).strip()
    if base != _base_subject(pin):
        raise OverlayError(
            f"{destination} is based on {base}, not {pin.tag}. Make a checkout in a "
            "new folder."
        )


def _require_nothing_to_lose(destination: Path, pin: Pin) -> None:
    require_checkout(destination)
    require_base(destination, pin)
    tips = ("HEAD", f"--glob=refs/heads/[{BRANCH[0]}]{BRANCH[1:]}")
    if unsaved := git(destination, "log", "--oneline", *tips, f"^{SAVED_REF}"):
        raise OverlayError(
            f"{destination} has commits that are not in patches/. Run `vllm-overlay "
            f"export {destination}` first, or use a new folder:\n{unsaved}"
        )


def _commit_base(scratch: Path, series: Series, source: str | None) -> Path:
    pin = series.pin
    if source is None:
        if not pin.sdist_sha256:
            raise OverlayError(
                f"The pin names no sdist. Pass --from a source of {pin.tag}."
            )
        # Imported here: its HTTP client would slow every other command down.
        from vllm_overlay.series.sdist import fetch_sdist

        source = str(fetch_sdist(pin))
    repository = commit_source(scratch, source, pin)
    status = read_status(Target(repository, pin.version), series)
    if status.state != State.CLEAN:
        names = status.names(State.MODIFIED, State.APPLIED, State.OUTDATED)
        raise OverlayError(
            f"{source} is not unpatched vLLM {pin.tag}: {', '.join(names)} differ."
        )
    return repository


def commit_source(scratch: Path, source: str, pin: Pin) -> Path:
    """A new repository in `scratch`, whose one commit is an archive or a git tag."""
    if os.path.isfile(source):
        repository = _unpack(Path(source), scratch)
        git(repository, "init", "--quiet")
        git(repository, "add", "--all", "--force")
    else:
        repository = scratch / "vllm"
        git(scratch, "init", "--quiet", repository.name)
        location = os.path.abspath(source) if os.path.exists(source) else source
        fetch = ("fetch", "--quiet", "--depth=1", "--no-tags", "--", location)
        git(repository, *fetch, f"refs/tags/{pin.tag}", user_config=True)
        git(repository, "read-tree", "--reset", "-u", "FETCH_HEAD")
    git(repository, "checkout", "--quiet", "--orphan", BRANCH)
    git(repository, "commit", "--quiet", "--message", _base_subject(pin))
    git(repository, "update-ref", BASE_REF, "HEAD")
    return repository


def _unpack(archive: Path, scratch: Path) -> Path:
    folder = scratch / "unpacked"
    try:
        if zipfile.is_zipfile(archive):
            shutil.unpack_archive(archive, folder, "zip")
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    except (EOFError, OSError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise OverlayError(f"Cannot unpack {archive}: {error}") from error
    for root in folder, *folder.glob("*"):
        if (root / "vllm" / "__init__.py").is_file():
            return root
    raise OverlayError(f"{archive} holds no vllm/ package.")


def commit_series(
    repository: Path, series: Series, only: Collection[str] | None = None
) -> str:
    """The last of one commit per patch. The work tree and branches are left alone."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        git(
            repository, "worktree", "add", "--detach", "--no-checkout", folder, BASE_REF
        )
        try:
            git(scratch, "read-tree", "HEAD")  # `am` checks out the files it needs.
            # Git would take a patch that has lost a hunk, so check the hashes first.
            paths = [p for p, c in series.changes.items() if c[0].before != ABSENT]
            git(scratch, "checkout-index", "--index", "--", *paths)
            base = Target(scratch, series.pin.version)
            series.applied_to({path: base.read(path) for path in series.changes})
            for name in series.texts if only is None else only:
                _commit_patch(scratch, name, series.texts[name], only is not None)
            return git(scratch, "rev-parse", "HEAD").strip()
        finally:
            git(repository, "worktree", "remove", "--force", folder)


def _commit_patch(repository: Path, name: str, text: str, is_partial: bool) -> None:
    try:
        git(repository, "am", "--quiet", "--keep-non-patch", stdin=text)
    except OverlayError as error:
        hint = " Add the groups that it builds on, with --group." * is_partial
        raise OverlayError(f"{name} does not apply.{hint}\n{error}") from error


def _switch_to_series(
    repository: Path, series: Series, only: Collection[str] | None
) -> None:
    tip = commit_series(repository, series, only)
    log = "log", "--reverse", "--format=%h %s", f"^{BASE_REF}"
    before = git(repository, *log, "HEAD").splitlines()
    all_in = commit_series(repository, series) if before and only is not None else tip
    kept = {x.partition(" ")[2] for x in git(repository, *log, all_in).splitlines()}
    git(repository, "checkout", "--quiet", "--no-overwrite-ignore", "-B", BRANCH, tip)
    git(repository, "update-ref", SAVED_REF, tip)
    for line in before:  # A merge may have lost a patch, and this is its last copy.
        if line.partition(" ")[2] not in kept:
            print(f"No longer in the series; `git cherry-pick` brings it back: {line}")
