# Records the standard on a chosen runner class, for you to download and commit. Edit the marked lines.
name: record parity standard

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of the runners that will check the standard
        type: string
        default: ubuntu-24.04

permissions:
  contents: read

jobs:
  record:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Edit: install your stack and paritycheck.
      - name: Install
        run: pip install -r requirements.txt
      # Edit: your short training run. It runs twice, so that a run that does not repeat is refused.
      - name: Capture
        run: |
          for run in first second; do
            paritycheck dump --out "$RUNNER_TEMP/$run" -- python train.py
          done
      - name: Record
        run: paritycheck record "$RUNNER_TEMP/first" "$RUNNER_TEMP/second" --standard standards/train.json
      - uses: actions/upload-artifact@v6
        with:
          name: standard
          path: standards/train.json
