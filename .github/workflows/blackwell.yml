# Needs a self-hosted runner (2.327.1 or later) labelled "blackwell", with a GPU of compute capability
# 10.x or 12.x, driver 580 or later, nvcc 13.0 or later and compute-sanitizer. It does not run on pull
# requests, which would give forks that machine.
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
    timeout-minutes: 180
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
      - name: Require a Blackwell GPU, without which its tests would only skip
        run: python -c "import torch; assert torch.cuda.get_device_capability()[0] in (10, 12)"
      # CI rehearses each of these steps in scripts/rehearse-workflow.
      - name: Build and install the wheel
        id: wheel
        run: scripts/test-wheel install
      # Each report is wanted whatever the ones before it found.
      - name: Check every kernel
        run: scripts/test-wheel check
      - name: Benchmark, with the block-scaled kernels beside torch._scaled_mm
        if: ${{ !cancelled() && steps.wheel.outcome == 'success' }}
        run: scripts/test-wheel bench
      - name: Test the wheel
        if: ${{ !cancelled() && steps.wheel.outcome == 'success' }}
        run: scripts/test-wheel pytest
      - name: Sanitize
        if: ${{ !cancelled() && steps.wheel.outcome == 'success' }}
        run: scripts/test-wheel sanitize memcheck
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: wheel-and-reports
          path: build/wheel/dist/
