# `make hooks` installs these. They run the tools in .venv, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: ^csrc/.*\.(h|cpp)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^torchkme/.*\.py$
        pass_filenames: false
