# Starts audit.yml once a day, if there is a nightly of torch that was not swept.
# OWNER is the account that holds auditbot, and COMMIT a whole commit hash.
name: Audit new nightlies
on: { schedule: [{ cron: "41 14 * * *" }], workflow_dispatch: {} }
permissions: {}
jobs:
  poll:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions: { issues: read, actions: write }
    steps:
      - uses: OWNER/auditbot@COMMIT
        id: poll
        with: { mode: poll } # with the filing job's repository, token and config, if it has them
      - if: steps.poll.outputs.nightly != ''
        env:
          GH_TOKEN: ${{ github.token }}
          NIGHTLY: ${{ steps.poll.outputs.nightly }}
        run: |
          gh workflow run audit.yml --repo "$GITHUB_REPOSITORY" --ref "$GITHUB_REF_NAME" \
            --raw-field torch="$NIGHTLY" --raw-field dry-run=false
