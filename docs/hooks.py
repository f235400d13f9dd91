"""MkDocs hooks that let the same Markdown serve as plain files and as a site.

A link to a file outside docs/ gets a page that shows the file. A paragraph that is only a link to a
script in examples/ is followed by that script. MkDocs reports links to missing files.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
EXAMPLE = re.compile(r"(?<=\n\n)\[[^]]+\]\((?:\.\./)+(examples/\w+\.py)\)(?=\n\n|\n\Z)")


def code_block(path):
    language = Path(path).suffix.removeprefix(".") or "text"
    return f"``````{language}\n{(ROOT / path).read_text('utf-8')}\n``````"


def site_path(path):
    """Return the page that shows `path`, a file or folder of the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # MkDocs leaves out names that start with a dot, and renames README.md.
    return f"source/{path.lstrip('.').removesuffix('.md').replace('README', 'readme')}.md"


def markdown_of(path):
    """Return a page as it is, a source file as a code block, and a folder as a list of links."""
    file = ROOT / path
    if file.is_dir():
        names = sorted(each.name for each in file.iterdir() if each.name[0] not in "._")
        return f"# `{path}/`\n\n" + "".join(f"- [{name}]({file.name}/{name})\n" for name in names)
    return file.read_text("utf-8") if file.suffix == ".md" else f"# `{path}`\n\n{code_block(path)}"


def on_files(files, config):
    paths = [f"docs/{file.src_uri}" for file in files.documentation_pages()]
    for path in paths:  # The list grows as links lead outside docs/.

        def relink(link, path=path):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
            if not (ROOT / target).exists():
                return link[0]
            if not target.startswith("docs/") and target not in paths:
                paths.append(target)
            return posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")

        text = markdown_of(path)
        if path.endswith(".md") or (ROOT / path).is_dir():
            text = EXAMPLE.sub(lambda link: f"{link[0]}\n\n{code_block(link[1])}", text)
            text = LINK.sub(relink, text)
        if path.startswith("docs/"):
            files.get_file_from_path(site_path(path)).content_string = text
        else:
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, site_path(path), content=text, inclusion=unlisted))
    return files
