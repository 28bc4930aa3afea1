# Audits this repository on GitHub's own Mac. Save it as .github/workflows/audit.yml.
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
    runs-on: macos-15 # The GPUs of the other images do not work.
    timeout-minutes: 240
    permissions: { contents: read }
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false, fetch-depth: 0 }
      - uses: OWNER/auditbot@COMMIT
        with:
          mode: sweep
          device: mps
          torch: 2.14.0 # 2.15 does not find this GPU.
          kornia: .
          budget: 3h
  file:
    needs: sweep
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions: { issues: write }
    steps:
      - uses: OWNER/auditbot@COMMIT
        with:
          mode: file
          dry-run: ${{ inputs.dry-run || false }}
