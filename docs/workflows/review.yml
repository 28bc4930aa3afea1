# Reviews each pull request.
# OWNER is the account that holds auditbot, and COMMIT a whole commit hash.
name: MPS review
on: pull_request
permissions: { contents: read }
jobs:
  review:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { fetch-depth: 2, persist-credentials: false }
      - uses: OWNER/auditbot@COMMIT
        with: { mode: review }
