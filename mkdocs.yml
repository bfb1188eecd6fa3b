# `make docs` builds the manual into site/. It needs no network, and opens as plain files.
site_name: rlx
site_description: Reinforcement-learning post-training for diffusion and autoregressive language models
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, toc.integrate, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - concepts.md
      - troubleshooting.md
  - Set up a task:
      - models.md
      - data.md
      - rewards.md
      - environments.md
      - check.md
      - engines.md
  - Choose a method:
      - trainers.md
      - objectives.md
      - algorithms.md
      - value-model.md
      - preferences.md
      - teams.md
      - feedback.md
      - asynchrony.md
      - methods.md
      - recipes.md
  - Run:
      - slurm.md
      - site.md
      - doctor.md
      - runs.md
  - Get results:
      - comparing.md
      - Tables, forks and export: studies.md
      - tracking.md
  - Look up:
      - settings.md
      - translating.md
      - python.md
      - controller.md
      - learning.md
      - performance.md
  - Build on it:
      - extending.md
      - architecture.md
      - contributing.md
