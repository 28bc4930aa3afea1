# Audits this repository on the emulated device. Save it as .github/workflows/audit.yml.
# OWNER is the account that holds auditbot, and COMMIT a whole commit hash.
name: Audit
on:
  schedule: [{ cron: "23 3 * * 1,4" }] # GitHub drops a cache that is not used for a week.
  workflow_dispatch:
    inputs:
      dry-run: { type: boolean, default: true }
permissions: {}
concurrency: auditbot
jobs:
  sweep:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions: { contents: read }
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false, fetch-depth: 0 }
      - uses: OWNER/auditbot@COMMIT
        with:
          mode: sweep
          device: emulated-mps
          kornia: .
          budget: 1h
  file:
    needs: sweep
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions: { issues: write }
    steps:
      - run: |
          echo "filing: { predicted: true }" > auditbot.yaml
      - uses: OWNER/auditbot@COMMIT
        with:
          mode: file
          config: auditbot.yaml
          dry-run: ${{ inputs.dry-run || false }}
