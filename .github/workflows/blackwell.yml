# Needs a self-hosted runner (2.327.1 or later) labelled "blackwell", with any Blackwell GPU, driver 580
# or later, nvcc 13.0 or later and compute-sanitizer. It does not run on pull requests, which would
# give forks that machine.
name: Blackwell wheel

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: blackwell

jobs:
  wheel:
    runs-on: [self-hosted, linux, blackwell]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the dependencies
        run: |
          git submodule update --init --checkout
          python -m venv .venv
          .venv/bin/pip install -r requirements-dev.txt
          PATH="$PWD/.venv/bin:$PATH" scripts/install-vllm
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Build and install the wheel
        id: wheel
        # Without the sources, nothing can import them in place of the wheel.
        run: |
          python -m build --no-isolation --skip-dependency-check --wheel
          pip install dist/*.whl
          rm -r nvfp4_gemv
          python -c "import nvfp4_gemv; assert 'cutlass' in nvfp4_gemv.kernels('gemm', 'cuda')"
      # Each report is wanted whatever the ones before it found.
      - name: Check every kernel
        shell: bash
        run: python -m nvfp4_gemv check | tee dist/check.txt
      - name: Benchmark, with the block-scaled kernels beside torch._scaled_mm
        if: ${{ !cancelled() && steps.wheel.outcome == 'success' }}
        run: python -m nvfp4_gemv bench --json dist/bench.json
      - name: Test the wheel
        if: ${{ !cancelled() && steps.wheel.outcome == 'success' }}
        run: python -m pytest
      - name: Sanitize
        if: ${{ !cancelled() && steps.wheel.outcome == 'success' }}
        run: scripts/sanitize memcheck
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: wheel-and-reports
          path: dist/
