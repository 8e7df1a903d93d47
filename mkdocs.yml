site_name: itgen
site_description: Information-theoretic generalization bounds and certificates, while you train
use_directory_urls: false  # so that site/index.html opens without a server
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/reference/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /results/*.md

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - Which number to use: guarantees.md
      - Glossary: glossary.md
  - In Python:
      - Certify your training: certifying.md
      - Training with SGLD: training.md
      - With scikit-learn: estimators.md
      - PAC-Bayes: pacbayes.md
      - Groups, recall and regression: tasks.md
  - With the commands:
      - Commands and config: commands.md
      - Data: data.md
      - Feature maps and networks: features.md
      - Studies: studies.md
      - Several devices: devices.md
  - What a run gives:
      - The report: report.md
      - The dashboard: dashboard.md
      - The run folder: run-folder.md
  - Background:
      - The mathematics: mathematics.md
      - Results: results.md
      - Speed: speed.md
      - Architecture: architecture.md
  - API reference:
      - reference/index.md
      - reference/certifying.md
      - reference/estimators.md
      - reference/bounds.md
      - Advanced:
          - reference/sgld.md
          - reference/schedules.md
          - reference/pacbayes.md
          - reference/lightning.md
          - reference/runs.md
          - reference/config.md
          - reference/data.md
          - reference/studies.md
          - reference/theory.md

theme:
  name: material
  font: false  # The pages ask no other site for anything.
  features: [navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
extra_css: [reference/style.css]

markdown_extensions:
  - pymdownx.highlight: {default_lang: text}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            # tests/test_reference.py asks for the documentation of every member that these keep.
            filters:
              - "!^_"
              # What only Lightning and torch call.
              - "!^(on_.*|setup|training_step|configure_optimizers|train_dataloader)$"
              - "!^(forward|train|get_extra_state|set_extra_state)$"
              # What only the learner asks of a posterior.
              - "!^(read|embed|measure|classify|undecided|training_loss|fit_prior|restart|settings)$"
              - "!^(weights|layers|gaussians|network_with|binary|moved|device)$"
