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
  - From asyncio:
      - rendezvous.md
      - orchestrators.md
  - Training:
      - training.md
      - data.md
      - checkpoints.md
      - large.md
      - trainers.md
      - adapters.md
  - Running a job:
      - launcher.md
      - torchrun.md
      - clusters.md
      - cli.md
      - operations.md
      - troubleshooting.md
  - How it works:
      - guarantees.md
      - recovery.md
      - protocol.md
      - performance.md
      - comparison.md
  - reference.md
  - contributing.md
