# `mkdocs build` writes the manual to site/. It needs no network, and its pages open from disk.
site_name: mfgeom
use_directory_urls: false
strict: true
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/site.py]
validation:
  links: {anchors: warn, unrecognized_links: warn}
  nav: {omitted_files: warn}
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site.py:FencedExamples]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # These misread named tuples. tests/test_help.py checks that every argument is explained.
              warn_unknown_params: false
              warn_missing_types: false
            docstring_section_style: list
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            heading_level: 3
nav:
  - README.md
  - docs/tutorial.md
  - Guides:
      - docs/steering.md
      - docs/free-replies.md
      - docs/monitors.md
      - docs/recipes.md
      - docs/own-code.md
      - docs/data.md
      - docs/positions.md
      - docs/models.md
      - docs/rewards.md
      - examples/README.md
  - Methods and results:
      - docs/statistics.md
      - docs/methods.md
      - docs/findings.md
      - docs/data-cards.md
      - docs/benchmarks.md
  - Reference:
      - docs/glossary.md
      - docs/api.md
      - docs/reference.md
      - docs/cli.md
      - hooks/README.md
      - docs/formats.md
      - docs/architecture.md
      - CHANGELOG.md
