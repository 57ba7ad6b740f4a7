name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      matrix:
        tests: [not system, system]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # Frozen experiments build their harness from history.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      # As root, for the tests on real Slurm.
      - run: |
          sudo git config --system --add safe.directory '*'
          sudo env "PATH=$PATH" .ci/run -m "${{ matrix.tests }}"
