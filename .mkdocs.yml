site_name: ckb-lightning
site_dir: build/site
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
exclude_docs: "*.py"
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Get started: [start-table.md, start-images.md, own-network.md, research.md]
  - How to:
      - data.md
      - own-tables.md
      - trust.md
      - labels.md
      - rare.md
      - regression.md
      - beyond.md
      - deploy.md
      - monitor.md
      - python.md
      - gpus.md
      - issues.md
  - Explanation: [method.md, paper.md, choosing.md]
  - Reference: [usage.md, api.md, files.md]
  - Evidence: [results.md, performance.md, tested.md]
