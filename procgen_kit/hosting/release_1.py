"""Reading a competition that release 1 hosted in one shared bare repository."""

import json
from pathlib import Path
from typing import Any

from procgen_kit.submission.repository import Repository

HEADINGS = ("Rank", "Tag", "Author", "Commit", "Score", "Status")


def is_shared_repository(folder: Path) -> bool:
    return (folder / "HEAD").is_file() and (folder / "objects").is_dir()


def standings(folder: Path) -> list[dict[str, Any]]:
    """Return the submissions as its leaderboard.json lists them."""
    repository = Repository(folder)
    grades = {f.stem: json.loads(f.read_bytes()) for f in folder.glob("competition/grades/*.json")}
    tags = {commit: grade["tag"] for commit, grade in grades.items()}
    for tag, commit in repository.submissions().items():
        tags.setdefault(commit, tag)
    entries: list[dict[str, Any]] = []
    for commit, tag in tags.items():
        grade = grades.get(commit, {})
        score = grade.get("score")
        author = repository.git("log", "-1", "--format=%an", commit).stdout.strip()
        status = "waiting" if not grade else "failed" if score is None else "graded"
        facts = {"tag": tag, "author": author, "commit": commit, "score": score}
        entries.append(facts | {"status": status, "failed_games": grade.get("failed", [])})
    entries.sort(key=lambda entry: (entry["score"] is None, -(entry["score"] or 0)))
    scores = [entry["score"] for entry in entries]
    return [
        {"rank": None if entry["score"] is None else scores.index(entry["score"]) + 1} | entry
        for entry in entries
    ]


def row(entry: dict[str, Any]) -> list[Any]:
    failed = entry["failed_games"]
    status = f"failed: {', '.join(failed)}" if failed else entry["status"]
    commit = entry["commit"][:10]
    return [entry["rank"], entry["tag"], entry["author"], commit, entry["score"], status]
