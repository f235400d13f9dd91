"""The docs' examples run, and their links lead somewhere."""

import html
import importlib.util
import json
import re
import shutil
import sys
import tomllib

import numpy as np
import pytest
import yaml
from helpers import ROOT, SMALL_PPO, Loop, make_trial, run, write

from procgen_kit import api
from procgen_kit.loading.trials import load_trials

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
TEXT = "\n".join(file.read_text() for file in PAGES)
PLUG_INS = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", TEXT, re.DOTALL))


def site_config():
    return yaml.safe_load((ROOT / "mkdocs.yml").read_text())


@pytest.mark.parametrize("file", PLUG_INS)
def test_each_plug_in_example_trains(file, workspace):
    code = PLUG_INS[file]
    if "import_keras" in code and not importlib.util.find_spec("keras"):
        pytest.skip("needs keras")
    write(workspace / file, code)
    name = re.search(r'@register_\w+\("(.+?)"', code)[1]
    choice = {
        "models": {"env": "procgen_env_wrapper", "model": {"custom_model": name}},
        "envs": {"env": name, "model": {"custom_model": "mlp", "fcnet_hiddens": [4]}},
        "algorithms": {"run": name},
    }[file.split("/")[0]]
    assert np.isfinite(Loop(make_trial(**SMALL_PPO | choice)).train()["total_loss"])


def test_each_experiment_example_is_valid(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", TEXT, re.DOTALL)
    assert [len(load_trials(write(tmp_path / "a.yaml", text))) for text in examples] == [1] * len(
        examples
    )


def test_links_lead_somewhere():
    for file in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
            text = (file.parent / path if path else file).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], file


def test_the_public_names_are_listed():
    table = (ROOT / "docs/api.md").read_text().partition("| For | Names |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(api.__all__)


def test_the_pages_that_are_made_from_the_code_are_current():
    """In a new process, as the command makes them: other tests hide and reload shipped files."""
    code = """if True:
        import json, procgen_kit.manual
        procgen_kit.use_workspace(".")
        print(json.dumps({name: page() for name, page in procgen_kit.manual.PAGES.items()}))
    """
    pages = json.loads(run([sys.executable, "-c", code]).stdout)
    assert "options.md" in pages
    for name, text in pages.items():
        assert (ROOT / "docs" / name).read_text() == text + "\n", name


def test_the_index_leads_to_every_page_and_the_manual_shows_every_example():
    index = (ROOT / "docs/index.md").read_text() + "(index.md)"
    assert [page for page in MANUAL if f"({page.relative_to(ROOT / 'docs')})" not in index] == []
    assert set(re.findall(r"^## (.*)", index, re.MULTILINE)) == {
        part for (part,) in (each for each in site_config()["nav"] if isinstance(each, dict))
    }
    shown = re.findall(r"^\[.*\]\(\.\./(.*)\)$", (ROOT / "docs/examples.md").read_text(), re.M)
    assert {ROOT / path for path in shown} == set(ROOT.glob("examples/*.py"))


def test_the_readme_gives_the_benchmarks_scores():
    table = (ROOT / "README.md").read_text().partition("| Recipe |")[2].partition("\n\n")[0]
    figures = re.findall(r"\d+[.,][\d.,]+(?: ± [\d.]+)?", table)
    benchmarks = (ROOT / "docs/benchmarks.md").read_text()
    assert figures
    assert [figure for figure in figures if figure not in benchmarks] == []


def test_the_citation_and_the_changelog_have_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == version
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_site_shows_examples_and_source_files_and_loads_nothing_from_elsewhere(tmp_path):
    pytest.importorskip("mkdocs")
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.md"))
    write(tmp_path / "examples/short.py", "print(sizes[0](1), '<b>')")
    write(tmp_path / "NOTES.md", "[Back](docs/index.md#top) [Folder](examples/)")
    page = "# Top\n\n[Notes](../NOTES.md)\n\n[Script](../examples/short.py)\n"
    write(tmp_path / "docs/index.md", page)
    write(tmp_path / "mkdocs.yml", yaml.safe_dump(site_config() | {"nav": ["index.md"]}))

    def build():
        from mkdocs.commands.build import build
        from mkdocs.config import load_config

        build(load_config(str(tmp_path / "mkdocs.yml"), strict=True))

    build()
    site = tmp_path / "out/site"
    for name in ("index.html", "source/examples/short.py.html"):
        source = (site / name).read_text()
        assert "print(sizes[0](1), '<b>')" in html.unescape(re.sub("<.*?>", "", source))
        assert not re.search(r'<(script|link|img)[^>]*="(https?:)?//', source)
    assert 'href="source/NOTES.html"' in (site / "index.html").read_text()
    assert 'href="../index.html#top"' in (site / "source/NOTES.html").read_text()
    assert 'href="examples/short.py.html"' in (site / "source/examples.html").read_text()

    write(tmp_path / "docs/index.md", page + "\n[Gone](../examples/gone.txt)\n")
    with pytest.raises(BaseException, match="1 warnings in strict mode"):
        build()
