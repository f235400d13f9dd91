"""The docs' examples run, and their links lead somewhere."""

import importlib.util
import json
import re
import sys

import numpy as np
import pytest
from helpers import ROOT, SMALL_PPO, Loop, make_trial, run, write

from procgen_kit import api
from procgen_kit.loading.trials import load_trials

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(file.read_text() for file in PAGES)
PLUG_INS = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", TEXT, re.DOTALL))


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
                h.lower().replace(" ", "-").replace("`", "") for h in headings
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


def test_the_readme_leads_to_every_page():
    text = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in text] == []
