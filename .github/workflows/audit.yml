# The weekly audit. docs/guides/weekly-audit.md says how to set up the Mac, and where to register it.
name: Audit

on:
  schedule:
    - cron: "23 3 * * 1" # GitHub delays or drops runs on the hour.
  workflow_dispatch:
    inputs:
      torch:
        description: stable, nightly, or a whole version. Any but stable is compared with stable.
        type: string
        default: stable
      dry-run:
        description: Write drafts, and send nothing
        type: boolean
        default: true

permissions: {}

# Two runs at once could both file a finding.
concurrency:
  group: auditbot
  queue: max # Otherwise a nightly would displace a waiting run.

jobs:
  sweep:
    name: Sweep ${{ matrix.shard }}
    runs-on: [self-hosted, macOS, ARM64]
    timeout-minutes: 360 # two budgets, the replay, bisecting, and the installs
    permissions:
      contents: read # for the checkout
    strategy:
      fail-fast: false
      matrix:
        shard: ["1/1"] # With two Macs: ["1/2", "2/2"]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: kornia/kornia # A release has no tests to replay.
          path: kornia-main
          fetch-depth: 0 # to bisect a new error
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint rejects `$/`
        with:
          mode: sweep
          device: mps
          torch: ${{ inputs.torch || 'stable' }}
          baseline-torch: ${{ inputs.torch && inputs.torch != 'stable' && 'stable' || '' }}
          kornia: kornia-main
          replay: |
            tests
            --ignore=tests/onnx
            --ignore=tests/performance
          shard: ${{ matrix.shard }}
          budget: 2h

  file:
    name: File
    needs: sweep
    if: ${{ !cancelled() }} # The shards that finished are filed even if one failed.
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read # for the checkout
      issues: write # the findings and the trackers
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint rejects `$/`
        with:
          mode: file
          dry-run: ${{ inputs.dry-run || false }}
