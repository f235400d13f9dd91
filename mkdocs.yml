# `mkdocs build --strict` writes the manual to out/site. The site loads nothing from the network.
site_name: procgen-kit
site_dir: out/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # It comes from a CDN. Pygments highlights the code instead.
  navigation_depth: 3
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
markdown_extensions:
  - codehilite: {noclasses: true, guess_lang: false}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tutorial:
      - tutorial.md
  - How-to guides:
      - install.md
      - running.md
      - experiments.md
      - python.md
      - examples.md
      - it-does-not-learn.md
      - recovery.md
      - watching.md
      - pretrained.md
      - tracking.md
      - results.md
      - extending.md
      - writing-a-loss.md
      - your-own-env.md
      - from-a-loss-to-a-paper.md
      - data.md
      - multi-agent.md
      - rllib.md
      - export.md
      - clusters.md
      - slurm.md
      - grading.md
      - submission.md
      - hosting.md
      - migration.md
      - di-engine.md
  - Reference:
      - commands.md
      - options.md
      - python-api.md
      - catalog.md
      - Algorithms:
          - Overview: algorithms/index.md
          - algorithms/policy-gradient.md
          - algorithms/generalization.md
          - algorithms/q-learning.md
          - algorithms/actor-critic.md
          - algorithms/memory.md
          - algorithms/hybrid.md
          - algorithms/offline.md
          - algorithms/imitation.md
          - algorithms/multi-agent.md
          - algorithms/league.md
          - algorithms/supervised.md
      - procgen.md
      - envs.md
      - multi-agent-envs.md
      - old-keys.md
      - api.md
      - Changelog: source/CHANGELOG.md
  - Explanation:
      - architecture.md
      - benchmarks.md
      - testing.md
      - Contributing: source/CONTRIBUTING.md
