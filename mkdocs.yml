site_name: partialout
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  palette:
    primary: white
nav:
  - Start here: index.md
  - Tutorials: [classroom.md, analyst.md, researcher.md, experiments.md]
  - Fit a model:
      - models.md
      - groups.md
      - moderators.md
      - event-studies.md
      - instruments.md
      - surveys.md
      - uncertainty.md
      - many-columns.md
  - Read data: [files.md, big-data.md]
  - Check the result:
      - diagnostics/verdicts.md
      - diagnostics/decompose.md
      - diagnostics/specifications.md
      - diagnostics/influence.md
      - diagnostics/sensitivity.md
      - diagnostics/shape.md
      - diagnostics/flexible.md
      - diagnostics/by.md
      - diagnostics/balance.md
  - Present it: [results.md, gallery.md, diagnostics/report.md, diagnostics/confidential.md]
  - Background: [mathematics.md, default-standard-error.md, other-tools.md, performance.md]
  - Reference: [reference.md, command.md, app.md]
markdown_extensions: [tables, pymdownx.superfences]
