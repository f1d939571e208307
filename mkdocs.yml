# `make docs` copies the pages to docs_dir and builds the site with Zensical, the successor of Material for MkDocs.
site_name: gmmhm-fast
site_description: Train an image classifier on noisy labels, and find the labels to re-check
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false # so that the pages also open without a server

theme:
  font: false # web fonts would load from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  links:
    anchors: warn
    not_found: warn

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # parses the source and never imports it
            docstring_options: # a docstring may describe several parameters in one entry
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            extensions: [docs/api/griffe_extension.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: README.md
  - Tutorials:
      - docs/tutorials/audit-and-retrain.md
      - docs/tutorials/own-model.md
  - Glossary: docs/glossary.md
  - Data:
      - docs/data.md
      - docs/leaks.md
      - docs/consensus.md
      - docs/loaders.md
  - Auditing:
      - docs/audit.md
      - docs/report.md
      - docs/data-issues.md
  - Training and prediction:
      - docs/training.md
      - docs/settings.md
      - docs/backbones.md
      - docs/evaluation.md
      - docs/compare.md
      - docs/speed.md
  - Library:
      - docs/library.md
      - docs/heads.md
      - docs/edward2.md
  - API reference:
      - docs/api/training.md
      - docs/api/labels.md
      - docs/api/data.md
      - docs/api/nn.md
      - docs/api/functional.md
  - Design and results:
      - docs/method.md
      - docs/audit-method.md
      - docs/benchmarks.md
      - docs/cpu-kernels.md
      - docs/gpu-kernels.md
      - docs/em.md
      - docs/quadrature.md
  - Project:
      - docs/contributing.md
      - CHANGELOG.md
