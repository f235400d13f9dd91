from procgen_kit.manual import PAGES
from procgen_kit.plugins import registry, workspace

registry.use_workspace(workspace.DEFAULT)
for name, page in PAGES.items():
    (workspace.DEFAULT / "docs" / name).write_text(page() + "\n")
