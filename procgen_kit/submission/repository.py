"""The workspace's git repository."""

import os
import re
import shlex
import subprocess
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from procgen_kit.credentials import redact
from procgen_kit.errors import InputError, RunError

TAG_PREFIX = "submission-"
_LFS_POINTER = re.compile(r"version https://git-lfs\.github\.com/spec/v1\r?\n")
_LFS_POINTER_BYTES = range(100, 1024)


class TreeEntry(NamedTuple):
    kind: str
    """`blob`, or `commit` for a submodule."""
    object_id: str
    size: int
    path: str


class Repository:
    """`variables` are added to git's environment, and `timeout` is in seconds per command."""

    def __init__(
        self, root: Path, variables: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> None:
        self.root, self._variables, self._timeout = root, dict(variables or {}), timeout

    def git(self, *arguments: str, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
        try:
            process = subprocess.run(
                ["git", "-C", str(self.root), *arguments],
                input=stdin,
                env=os.environ | self._variables,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self._timeout,
                # With no terminal, a command that nobody attends cannot wait for a password.
                start_new_session=self._timeout is not None,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise RunError(f"git {arguments[0]} took over {self._timeout:g} s.") from None
        if process.returncode and (
            other := re.search("dubious ownership.* '(.*)'", process.stderr)
        ):
            raise InputError(
                f"{other[1]} belongs to another user, so git will not use it: its settings and"
                " hooks would run as you. Use a clone of your own, or if you trust its owner:"
                f" git config --global --add safe.directory {shlex.quote(other[1])}"
            )
        return process

    def output(self, *arguments: str, stdin: str | None = None) -> str:
        process = self.git(*arguments, stdin=stdin)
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

    def tree(self, commit: str) -> list[TreeEntry]:
        """Return the files and submodules of a commit."""
        listing = self.output("ls-tree", "-r", "-l", "-z", "--full-tree", commit)
        entries = []
        for facts, _, path in (line.partition("\t") for line in listing.split("\0") if line):
            _, kind, object_id, size = facts.split()
            entries.append(TreeEntry(kind, object_id, int(size) if size.isdigit() else 0, path))
        return entries

    def incomplete_parts(self, commit: str) -> list[str]:
        """Return a problem for each submodule and Git LFS file, whose contents a commit lacks."""
        entries = self.tree(commit)
        problems = [
            f"{entry.path}: is a submodule, whose files are not submitted. Commit a copy instead."
            for entry in entries
            if entry.kind == "commit"
        ]
        small = [entry for entry in entries if entry.size in _LFS_POINTER_BYTES]
        wanted = "".join(f"{entry.object_id}\n" for entry in small)
        contents = self.output("cat-file", "--batch=%(objectname)", stdin=wanted)
        pointers = set(re.findall(rf"(?m)^(\w+)\n{_LFS_POINTER.pattern}", contents))
        return problems + [
            f"{entry.path}: is in Git LFS, whose files are not submitted. Remove it, or commit the"
            " file itself: `git lfs untrack`, then `git add --renormalize .`"
            for entry in small
            if entry.object_id in pointers
        ]

    def submissions(self) -> dict[str, str]:
        """Return the commit of each submission-* tag, oldest first."""
        pattern = f"refs/tags/{TAG_PREFIX}"
        listing = ["for-each-ref", "--sort=creatordate", "--format=%(objectname) %(refname)"]
        tags = parse_references(self.output(*listing, f"{pattern}*", f"{pattern}*/**"))
        found = {tag.removeprefix("refs/tags/"): self.commit_of(at) for tag, at in tags.items()}
        return {tag: commit for tag, commit in found.items() if commit}

    def commit_of(self, revision: str) -> str | None:
        """Return the commit that a revision leads to, or None if it leads to none."""
        return self.git("rev-parse", "--verify", "-q", f"{revision}^{{commit}}").stdout[:-1] or None

    def check_remote(self, remote: str) -> None:
        if remote not in self.output("remote").split("\n"):
            raise InputError(
                f"there is no remote '{remote}'. Add it with: git remote add {remote} URL"
            )

    def check_submittable(self, tag: str, remote: str) -> str:
        """Return the current branch, or raise InputError if HEAD cannot be pushed as `tag`."""
        if not self.exists() or self.git("rev-parse", "--verify", "HEAD").returncode:
            raise InputError(
                f"{self.root} is not a git repository with a commit. Make it one first."
            )
        if self.git("check-ref-format", f"refs/tags/{tag}").returncode:
            raise InputError(f"'{tag}' cannot be a tag. Use letters, digits, '.', '-' and '_'.")
        if odd := next((c for c in tag if c.isspace() or not c.isprintable()), None):
            raise InputError(
                f"{tag!r} has an invisible character, {unicodedata.name(odd, 'unnamed')}"
                f" (U+{ord(odd):04X}). Type the name again."
            )
        if changes := self.output("status", "--porcelain"):
            raise InputError(
                f"there are uncommitted changes. Commit or stash them first:\n{changes}"
            )
        if not (branch := self.git("symbolic-ref", "--quiet", "HEAD").stdout.strip()):
            raise InputError("no branch is checked out. Switch to one first.")
        self.check_remote(remote)

        head = self.output("rev-parse", "HEAD")
        here = parse_references(self.git("show-ref", "--tags", "--dereference").stdout)
        there = parse_references(self.output("ls-remote", "--tags", "--", remote))
        for reference, commit in (*here.items(), *there.items()):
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


def parse_references(listing: str) -> dict[str, str]:
    """Return each reference's object. Names may hold Unicode spaces, so `split` would not do."""
    return {name: at for at, name in re.findall(r"(?m)^([0-9a-f]+)[ \t]([^\n]+)$", listing)}
