name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy, rustfmt
      - run: .ci/run

  training:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v10.0.1
      - uses: dtolnay/rust-toolchain@stable
      - run: uv venv --seed
      - run: uv pip install --torch-backend cpu torch
      - run: make test-training PYTHON=.venv/bin/python

  wheel:
    strategy:
      fail-fast: false
      matrix:
        # ONNX Runtime has no Python 3.14 wheel for Intel Macs.
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: dtolnay/rust-toolchain@stable
      - run: cargo test --locked -p facewarp-core
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: auto
      - name: Test the wheel
        run: |
          python -m pip install "pip>=26"
          python -m pip install --only-binary :all: "$(echo dist/*.whl)[dask]"
          python -m pip install --group dev
          facewarp samples samples
          python -m pytest -q tests
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.os }}
          path: dist

  sdist-with-minimum-dependencies:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v10.0.1
      - uses: dtolnay/rust-toolchain@stable
      - run: uv build --sdist
      - run: uv venv --seed
      - run: uv pip install --resolution lowest-direct -r pyproject.toml --extra dask
      - run: uv pip install --group dev dist/*.tar.gz
      - run: .venv/bin/facewarp samples samples
      - run: .venv/bin/pytest -q tests
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist
