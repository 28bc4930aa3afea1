name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions: {}

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

# Hosted runners only: a pull request runs its own code here.
jobs:
  test:
    name: Tests and linters
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read # for the checkout
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: .ci/run
        env: # Two CUDA builds of torch would not fit on the disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
          UV_TORCH_BACKEND: cpu

  slow:
    name: Slow tests
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read # for the checkout
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: make test-slow TORCH=torch==2.13.0 # kornia 0.8.3 does not import on 2.16 or later.
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  mps:
    name: Smoke test on MPS
    runs-on: macos-15 # The virtual GPU of macOS 26 cannot compile torch's shaders.
    timeout-minutes: 30
    permissions:
      contents: read # for the checkout
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint rejects `$/`
        id: audit
        with:
          mode: sweep
          device: mps
          torch: 2.13.0 # kornia 0.8.3 does not import on 2.16 or later.
          kornia: 0.8.3
          select: |
            *Shear*
            *draw_line
            *gaussian_blur2d
          budget: 10m
      - name: Expect the known faults of that release
        env:
          RUN: ${{ steps.audit.outputs.run-folder }}
        run: |
          jq -e '.environment | .device == "mps" and (.predicted | not)' "$RUN/run.json"
          jq -e '[.findings[].kind] | contains(["device-placement", "launch-bound"])' "$RUN/findings.json"
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.13"
      - name: Classify planted faults, and test the emulator on a build that has MPS
        run: |
          python3 -m venv "$RUNNER_TEMP/doctor"
          "$RUNNER_TEMP/doctor/bin/pip" install --quiet torch==2.14.0 '.[dev]'
          "$RUNNER_TEMP/doctor/bin/auditbot" doctor --device mps
          "$RUNNER_TEMP/doctor/bin/pytest" -q tests/plugin tests/devices/test_emulated*.py
