"""The workspace's git repository."""

import os
import subprocess
from pathlib import Path

from procgen_kit.credentials import redact
from procgen_kit.errors import InputError, RunError

TAG_PREFIX = "submission-"


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root

    def git(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = ["git", "-C", str(self.root), *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )

    def output(self, *arguments: str) -> str:
        process = self.git(*arguments)
        if process.returncode:
            raise RunError(f"git {arguments[0]} failed: {redact(process.stderr.strip())}")
        return process.stdout.rstrip("\n")

    def exists(self) -> bool:
        top = self.git("rev-parse", "--show-toplevel").stdout.rstrip("\n")
        return bool(top) and Path(top).resolve() == self.root.resolve()

    def files(self) -> list[Path]:
        """Return the files that a commit of everything would hold."""
        return [path for path in self._paths() if path.is_file()]

    def outward_links(self) -> list[Path]:
        """Return the symbolic links whose targets a commit would not hold."""
        links, root = filter(Path.is_symlink, self._paths()), self.root.resolve()
        return [link for link in links if not Path(os.path.realpath(link)).is_relative_to(root)]

    def _paths(self) -> list[Path]:
        if not self.exists():
            tops = (path for path in self.root.iterdir() if not path.name.startswith("."))
            return [path for top in tops for path in (top, *top.rglob("*"))]
        names = self.output("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return [self.root / name for name in names.split("\0") if name]

    def paths_in_history(self) -> set[Path]:
        """Return each relative path that HEAD or an ancestor holds, since a push sends them all."""
        if self.git("rev-parse", "--verify", "HEAD").returncode:
            return set()
        added = ("--root", "--diff-merges=first-parent", "--no-renames", "--diff-filter=A")
        names = self.output("log", "--format=", "--name-only", "-z", *added, "HEAD", "--")
        return {Path(name) for name in names.split("\0") if name}

    def submissions(self) -> dict[str, str]:
        """Return the commit of each submission-* tag, oldest first."""
        pattern = f"refs/tags/{TAG_PREFIX}"
        listing = ["for-each-ref", "--sort=creatordate", "--format=%(refname:strip=2)"]
        tags = self.output(*listing, f"{pattern}*", f"{pattern}*/**").splitlines()
        found = {t: self.git("rev-parse", "--verify", f"refs/tags/{t}^{{commit}}") for t in tags}
        return {tag: reply.stdout.strip() for tag, reply in found.items() if not reply.returncode}

    def check_submittable(self, tag: str, remote: str) -> str:
        """Return the current branch, or raise InputError if HEAD cannot be pushed as `tag`."""
        if not self.exists() or self.git("rev-parse", "--verify", "HEAD").returncode:
            raise InputError(
                f"{self.root} is not a git repository with a commit. Make it one first."
            )
        if self.git("check-ref-format", f"refs/tags/{tag}").returncode:
            raise InputError(f"'{tag}' cannot be a tag. Use letters, digits, '.', '-' and '_'.")
        if changes := self.output("status", "--porcelain"):
            raise InputError(
                f"there are uncommitted changes. Commit or stash them first:\n{changes}"
            )
        if not (branch := self.git("symbolic-ref", "--quiet", "HEAD").stdout.strip()):
            raise InputError("no branch is checked out. Switch to one first.")
        if remote not in self.output("remote").split():
            raise InputError(
                f"there is no remote '{remote}'. Add it with: git remote add {remote} URL"
            )

        head = self.output("rev-parse", "HEAD")
        here = self.git("show-ref", "--tags", "--dereference").stdout
        there = self.output("ls-remote", "--tags", "--", remote)
        for commit, reference in map(
            str.split, f"{here}\n{there}".strip().replace("\n\n", "\n").splitlines()
        ):
            name = reference.removeprefix("refs/tags/").removesuffix("^{}")
            if name == tag:
                raise InputError(f"the tag {tag} exists. Choose another name.")
            if name.startswith(TAG_PREFIX) and commit == head:
                raise InputError(
                    f"this commit was already submitted as {name}."
                    " A new tag on it starts no evaluation."
                )
        return branch

    def tag_and_push(self, tag: str, branch: str, remote: str) -> None:
        """Push a new tag and the branch atomically. If the push fails, delete the tag."""
        self.output("tag", "--annotate", "--message", tag, tag)
        try:
            self.output("push", "--atomic", "--", remote, branch, f"refs/tags/{tag}")
        except BaseException:
            self.git("tag", "--delete", tag)
            raise
