site_name: adahat-avalanche
strict: true
docs_dir: .  # So that the README and the notebooks are pages, and links work in a clone too.
site_dir: build/site
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/assets
  !/docs
  !/notebooks
  !/benchmarks
  /benchmarks/results
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [docs/site.css]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
hooks: [.ci/notebook_links.py]
plugins:
  - same-dir
  - search
  - mkdocs-jupyter: {include: ["*.ipynb"], cache: false, custom_mathjax_url: ""}
  - mkdocstrings:
      handlers:
        python:
          options:
            filters:
              - "!^_"
              - "!^(before|after)_(train|eval|forward|backward|update)"  # Avalanche's callbacks.
              - "!^(adaptation|answer|make_optimizer)$"
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Start: README.md
  - Guides:
      - docs/how-it-works.md
      - Notebooks:
          - notebooks/01-quick-start.ipynb
          - notebooks/02-inside-adahat.ipynb
          - notebooks/03-your-own-network.ipynb
          - notebooks/04-how-forgetting-happens.ipynb
          - notebooks/05-a-pretrained-network.ipynb
      - docs/scripts.md
      - docs/networks.md
      - docs/without-task-labels.md
      - docs/language.md
      - docs/own-images.md
      - docs/comparing.md
      - docs/checkpoints.md
      - docs/devices.md
      - docs/export.md
      - docs/forgetting.md
      - docs/own-method.md
  - Reference:
      - docs/strategies.md
      - docs/guarantee.md
      - docs/plugins.md
      - docs/metrics.md
      - docs/diagnostics.md
      - docs/data.md
      - docs/command-line.md
      - docs/report.md
      - docs/api.md
      - docs/architecture.md
      - CHANGELOG.md
  - Results:
      - docs/sparse-hat.md
      - docs/rationed-hat.md
      - docs/reproduction.md
      - docs/speed.md
