name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y qemu-user gcc-aarch64-linux-gnu
      # Its entries are named by their generated code and their tools, so an old one is never wrong.
      - uses: actions/cache@v4
        with:
          path: .pytest_cache/d/code
          key: code-${{ hashFiles('pyproject.toml', 'codegen/**') }}-${{ github.sha }}
          restore-keys: code-${{ hashFiles('pyproject.toml', 'codegen/**') }}-
      - run: .ci/run
