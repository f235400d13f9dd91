"""A submitted commit as the evaluator would have it: its files, without their repository."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from procgen_kit.checkpoints import pretrained
from procgen_kit.errors import InputError, RunError, suggest
from procgen_kit.grading.limits import GB, Limits
from procgen_kit.grading.sandbox import remove
from procgen_kit.submission.checks import FILE_BYTES
from procgen_kit.submission.repository import TAG_PREFIX, Repository


def find_tag(folder: Path, name: str) -> tuple[Repository, str, str]:
    """Return the repository around `folder`, and the full name and commit of one of its tags."""
    repository = Repository(folder)
    if repository.git("rev-parse", "--git-dir").returncode:
        raise InputError(f"--tag: {folder} is not in a git repository.")
    tag, tags = TAG_PREFIX + name.removeprefix(TAG_PREFIX), repository.submissions()
    if tag not in tags:
        raise InputError(f"--tag: there is no tag '{tag}' in {folder}.{suggest(tag, tags)}")
    return repository, tag, tags[tag]


@contextlib.contextmanager
def checked_out(
    repository: Repository,
    commit: str,
    limits: Limits,
    warn: Callable[[str], None],
    parent: Path | None = None,
) -> Iterator[Path]:
    """Yield a temporary folder with the commit's files. Nothing in the commit is run."""
    if problems := repository.incomplete_parts(commit):
        raise InputError(" ".join(problems))
    if (size := sum(entry.size for entry in repository.tree(commit))) > limits.disk * GB:
        raise InputError(f"its files take {size / GB:g} GB, over the limit of {limits.disk:g} GB.")
    folder = Path(tempfile.mkdtemp(prefix="submission-", dir=parent)).resolve()
    try:
        (root := folder / "checkout").mkdir()
        git_folder = repository.output("rev-parse", "--path-format=absolute", "--git-common-dir")
        variables = {"GIT_DIR": git_folder, "GIT_WORK_TREE": str(root), "GIT_LFS_SKIP_SMUDGE": "1"}
        export = Repository(root, variables | {"GIT_INDEX_FILE": str(folder / "index")})
        try:
            export.output("read-tree", "--no-sparse-checkout", "--reset", "-u", commit)
        except RunError as error:
            raise InputError(f"its commit cannot be checked out: {error}") from None
        _remove_forbidden_files(root, warn)
        if (agents := root.joinpath(*pretrained.FOLDER.parts[-2:])).is_dir():
            remove(agents.resolve())  # A fork of the kit's repository has them.
        yield root
    finally:
        remove(folder)


def _remove_forbidden_files(root: Path, warn: Callable[[str], None]) -> None:
    for folder, subfolders, files in os.walk(root):
        for path in (Path(folder, name) for name in sorted(subfolders + files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                warn(f"{path.relative_to(root)} links out of the commit, so it is removed.")
                path.unlink()
            elif path.lstat().st_size > FILE_BYTES and not path.is_dir():
                warn(f"{path.relative_to(root)} is over 30 MB, so the rules remove it.")
                path.unlink()
