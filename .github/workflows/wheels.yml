# Builds the manylinux wheels on GitHub's own runners, which have no GPU, and tries each on the CPU.
# For a tag such as v1.2.3, it attaches them to that release.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/run wheel
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.runner }}
          path: dist/*.whl

  try:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        versions:
          - { python: "3.10", torch: "torch==2.11.*" }
          - { python: "3.14", torch: torch }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - uses: actions/download-artifact@v7
        with:
          name: ${{ matrix.runner }}
      - run: pip install --no-cache-dir '${{ matrix.versions.torch }}' ./*.whl
      - name: Require every default target
        run: nvfp4-gemv info | grep 'for sm_80, sm_90a, sm_100f, sm_120f$'
      - run: nvfp4-gemv demo
      - run: nvfp4-gemv check

  release:
    if: github.ref_type == 'tag'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - name: Require the tag to be the wheels' version
        run: ls nvfp4_gemv-"${GITHUB_REF_NAME#v}"-*.whl
      - name: Attach the wheels
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload "$GITHUB_REF_NAME" ./*.whl
