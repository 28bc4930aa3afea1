# The weekly audit. Save it as .github/workflows/audit.yml.
# OWNER is the account that holds auditbot, and COMMIT a whole commit hash.
name: Audit
on:
  schedule: [{ cron: "23 3 * * 1" }]
  workflow_dispatch:
    inputs:
      torch: { description: "stable, nightly, or a whole version", default: stable }
      dry-run: { type: boolean, default: true }
permissions: {}
concurrency: { group: auditbot, queue: max } # Otherwise a nightly would displace a waiting run.
jobs:
  sweep:
    runs-on: [self-hosted, macOS, ARM64]
    timeout-minutes: 300
    steps:
      - uses: OWNER/auditbot@COMMIT
        with:
          mode: sweep
          device: mps
          budget: 2h
          torch: ${{ inputs.torch || 'stable' }}
          baseline-torch: ${{ inputs.torch && inputs.torch != 'stable' && 'stable' || '' }}
  file:
    needs: sweep
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions: { issues: write }
    steps:
      - uses: OWNER/auditbot@COMMIT
        with:
          mode: file
          dry-run: ${{ inputs.dry-run || false }}
