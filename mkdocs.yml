site_name: Ranvier
site_dir: build/site
strict: true
theme:
  name: material
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/linked]
          options:
            docstring_options: {warn_missing_types: false}
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            show_submodules: false
nav:
  - index.md
  - Models:
      - composing.md
      - converting.md
      - layers.md
      - sequences.md
      - custom-layers.md
  - Shapes:
      - shapes.md
      - debugging.md
      - tools.md
      - inspecting.md
      - type-checking.md
  - Functions:
      - functional.md
      - optimizers.md
  - Projects:
      - training.md
      - resuming.md
      - saving.md
      - rewriting.md
  - About:
      - coming-from.md
      - performance.md
      - limits.md
      - architecture.md
  - reference.md
