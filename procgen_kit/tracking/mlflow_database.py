"""The SQLite database in which MLflow tracks runs when no tracking URI is set."""

import os
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

DATABASE, ARTIFACTS = "mlflow.db", ".mlflow-artifacts"
_ARTIFACT_URI = re.compile(rf"file:.*/{re.escape(ARTIFACTS)}((?:/\w+)*)")


def open_database(root: Path) -> str:
    """Create or update the database in `root`, change into that folder, and return its URI."""
    os.chdir(root)  # MLflow and SQLAlchemy disagree on how to quote a path in a URI.
    if not os.path.exists(DATABASE):
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        # It is built in a temporary folder, since a half-built database never opens again.
        with tempfile.TemporaryDirectory(dir=".", prefix=".mlflow-") as draft:
            uri = f"sqlite:///{Path(draft).name}/{DATABASE}"
            SqlAlchemyStore(uri, (root / ARTIFACTS).as_uri()).engine.dispose()
            if not os.path.exists(DATABASE):
                os.rename(Path(draft, DATABASE), DATABASE)
    relocate_artifacts(root)
    return f"sqlite:///{DATABASE}"


def relocate_artifacts(root: Path) -> None:
    """Point the database in `root` at the artifacts beside it, in case the folder has moved.

    MLflow stores artifact locations as absolute URIs, and has no API to change them.
    """
    with closing(sqlite3.connect(root / DATABASE, timeout=60)) as database, database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            for (old,) in database.execute(f"SELECT DISTINCT {column} FROM {table}").fetchall():
                if not (match := _ARTIFACT_URI.fullmatch(old or "")):
                    continue
                source, target = Path(unquote(urlsplit(old).path)), root / (ARTIFACTS + match[1])
                if target.as_uri() == old:
                    continue
                if table == "runs" and source.is_dir() and not target.exists():
                    shutil.copytree(source, target)  # `mv results/*` leaves hidden folders behind.
                update = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
                database.execute(update, (target.as_uri(), old))
