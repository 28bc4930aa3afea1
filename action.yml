name: auditbot
description: Find where kornia breaks or crawls on a GPU, and keep an issue tracker true about it.

branding:
  icon: search
  color: orange

inputs:
  mode:
    description: >-
      sweep; file, from the artifacts of this workflow run's sweeps; both; review, of a pull request;
      or poll, for a nightly that was not swept.
    default: both
  device:
    description: mps, cuda, emulated-mps or auto. By default, the config's.
    default: ""
  torch:
    description: stable, nightly, or a whole version such as 2.13.0.
    default: stable
  baseline-torch:
    description: A second torch to sweep on the same machine and compare with. Its findings are not filed.
    default: ""
  kornia:
    description: latest, a whole version such as 0.9.2, or the folder of a checkout. A review takes the workspace by default.
    default: latest
  select:
    description: Patterns of dotted op names, one a line. By default, every op.
    default: ""
  replay:
    description: Arguments for pytest, one a line, to also replay those tests of the kornia checkout.
    default: ""
  budget:
    description: The time limit of each sweep or review, such as 30m or 2h.
    default: ""
  shard:
    description: I/N, to sweep the I-th of N parts of the ops.
    default: ""
  config:
    description: A file in the workspace, with settings to merge over the defaults.
    default: ""
  repository:
    description: Where to file, as OWNER/NAME.
    default: ${{ github.repository }}
  token:
    description: A token that may write issues there. A sweep or a review never gets it.
    default: ${{ github.token }}
  dry-run:
    description: true to write the plan and the drafts, and send nothing.
    default: "false"
  artifact:
    description: How the names of the artifacts start. Give each audit in one workflow its own.
    default: auditbot
  fail-on:
    description: >-
      What fails a review. error (a new error that merits an issue, a broken op, or an edit that could not
      be compared), any (any other new finding too), or never.
    default: error
  bisect-budget:
    description: The time limit for bisecting a sweep's new errors, or 0 to bisect none.
    default: 20m

outputs:
  findings:
    description: The number of findings.
    value: ${{ steps.file.outputs.findings || steps.sweep.outputs.findings || steps.review.outputs.findings }}
  new:
    description: With a baseline or in a review, the number of findings that are new.
    value: ${{ steps.file.outputs.new || steps.sweep.outputs.new || steps.review.outputs.new }}
  fixed:
    description: With a baseline or in a review, the number of findings that are fixed.
    value: ${{ steps.file.outputs.fixed || steps.sweep.outputs.fixed || steps.review.outputs.fixed }}
  created:
    description: The number of findings whose issue was created; 0 in a dry run.
    value: ${{ steps.file.outputs.created }}
  closed:
    description: The number of findings whose issue was closed; 0 in a dry run.
    value: ${{ steps.file.outputs.closed }}
  tracker-url:
    description: The address of the tracking issue, if there is one.
    value: ${{ steps.file.outputs.tracker-url }}
  nightly:
    description: After a poll, the version of the newest nightly if it was not swept. Otherwise empty.
    value: ${{ steps.poll.outputs.nightly }}
  run-folder:
    description: The folder that is kept as the artifact.
    value: ${{ steps.check.outputs.run-folder }}

# Each script starts in the Action's own folder, so that Python imports nothing from the workspace,
# and ends with `exec`, so that a cancellation reaches Python.
runs:
  using: composite
  steps:
    - name: Check the inputs
      id: check
      shell: bash
      env:
        ALL_INPUTS: ${{ toJSON(inputs) }}
        INPUT_MODE: ${{ inputs.mode }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_TORCH: ${{ inputs.torch }}
        INPUT_BASELINE_TORCH: ${{ inputs.baseline-torch }}
        INPUT_KORNIA: ${{ inputs.kornia }}
        INPUT_SELECT: ${{ inputs.select }}
        INPUT_REPLAY: ${{ inputs.replay }}
        INPUT_BUDGET: ${{ inputs.budget }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_REPOSITORY: ${{ inputs.repository }}
        INPUT_TOKEN: ${{ inputs.token }}
        INPUT_DRY_RUN: ${{ inputs.dry-run }}
        INPUT_ARTIFACT: ${{ inputs.artifact }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_BISECT_BUDGET: ${{ inputs.bisect-budget }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        exec python3 -E -m auditbot.action check

    - name: Install uv
      uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
      with:
        version: 0.12.4 # the newest whose checksum this release of setup-uv knows, and so verifies
        enable-cache: false
        ignore-empty-workdir: true # The Action needs no checkout.

    - name: Make an environment without torch
      shell: bash
      env:
        AUDITBOT_WORK: ${{ steps.check.outputs.work }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        uv venv --no-project --python '>=3.11,<3.14' "$AUDITBOT_WORK/tools"
        exec uv pip install --python "$AUDITBOT_WORK/tools/bin/python" -r auditbot/action/requirements.txt

    - name: Fetch what the last sweep left
      if: steps.check.outputs.cached != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.check.outputs.cached }}
        key: ${{ steps.check.outputs.cache-name }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.check.outputs.cache-name }}-

    - name: Sweep
      id: sweep
      if: steps.check.outputs.mode == 'sweep' || steps.check.outputs.mode == 'both'
      shell: bash
      env:
        AUDITBOT_WORK: ${{ steps.check.outputs.work }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        exec "$AUDITBOT_WORK/tools/bin/python" -E -m auditbot.action sweep

    - name: Keep what the next sweep needs
      if: steps.check.outputs.cached != ''
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.check.outputs.cached }}
        key: ${{ steps.check.outputs.cache-name }}-${{ github.run_id }}-${{ github.run_attempt }}

    - name: Fetch the sweeps
      if: steps.check.outputs.mode == 'file'
      uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        pattern: ${{ steps.check.outputs.download-pattern }}
        path: ${{ steps.check.outputs.downloads }}

    - name: File
      id: file
      if: steps.check.outputs.mode == 'file' || steps.check.outputs.mode == 'both'
      shell: bash
      env:
        AUDITBOT_WORK: ${{ steps.check.outputs.work }}
        GH_TOKEN: ${{ inputs.token }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        exec "$AUDITBOT_WORK/tools/bin/python" -E -m auditbot.action file

    - name: Review
      id: review
      if: steps.check.outputs.mode == 'review'
      shell: bash
      env:
        AUDITBOT_WORK: ${{ steps.check.outputs.work }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        exec "$AUDITBOT_WORK/tools/bin/python" -E -m auditbot.action review

    - name: Look for a new nightly
      id: poll
      if: steps.check.outputs.mode == 'poll'
      shell: bash
      env:
        AUDITBOT_WORK: ${{ steps.check.outputs.work }}
        GH_TOKEN: ${{ inputs.token }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        exec "$AUDITBOT_WORK/tools/bin/python" -E -m auditbot.action poll

    - name: Keep the run folder
      if: always() && steps.check.outputs.run-folder != ''
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.check.outputs.upload-name }}
        path: ${{ steps.check.outputs.run-folder }}
        overwrite: true # for a job that is run again
