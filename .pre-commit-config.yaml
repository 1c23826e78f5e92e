# The hook uses the versions pinned in constraints.txt, which `make` installs into .venv.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, import-linter and mypy
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
