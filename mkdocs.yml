site_name: asyncrdzv
site_description: Rendezvous for elastic PyTorch training, on etcd v3 and asyncio
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - admonition
  - tables
  - toc: {permalink: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}
  - pymdownx.snippets: {check_paths: true}
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - Training:
      - training.md
      - recovery.md
      - checks.md
      - checkpoints.md
      - large.md
      - hangs.md
      - data.md
      - launcher.md
      - torchrun.md
      - migrating.md
  - Frameworks:
      - transformers.md
      - lightning.md
      - accelerate.md
      - adapters.md
  - Other uses:
      - orchestrators.md
      - notebooks.md
      - store.md
  - Running it:
      - cli.md
      - history.md
      - operations.md
      - clusters.md
      - failures.md
  - How it works:
      - guarantees.md
      - protocol.md
      - format.md
      - performance.md
      - comparison.md
  - glossary.md
  - reference.md
  - contributing.md
