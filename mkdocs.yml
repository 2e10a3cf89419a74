site_name: Lockstep
# The README is the first page, and the manual links to the examples and benchmarks.
docs_dir: .
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/examples/
  !/benchmarks/
  __pycache__/
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on a Git host.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_source: false
            filters: ["!^_"]
nav:
  - README.md
  - Contents: docs/README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - Training:
          - docs/training.md
          - docs/data.md
          - docs/less-work.md
          - docs/post-training.md
          - docs/recipes.md
          - docs/monitoring.md
      - Checkpoints:
          - docs/checkpoints.md
          - docs/export.md
          - docs/snapshots.md
          - docs/old-checkpoints.md
      - Running:
          - docs/launching.md
          - docs/gpus.md
          - docs/checking.md
          - docs/ray.md
      - Large models:
          - docs/memory.md
          - docs/model-parallelism.md
          - docs/sequence-parallelism.md
          - docs/zenflow.md
      - Existing code:
          - docs/accelerate.md
          - docs/trainer.md
          - docs/lightning.md
          - docs/ludwig.md
          - docs/migrating.md
          - docs/frameworks.md
  - Concepts:
      - docs/same-numbers.md
      - docs/weighting.md
      - docs/random-numbers.md
      - docs/prepared-models.md
      - docs/failures.md
      - docs/glossary.md
  - Reference:
      - docs/options.md
      - docs/reference.md
      - docs/checkpoint-format.md
      - docs/performance.md
  - docs/development.md
  - CHANGELOG.md
