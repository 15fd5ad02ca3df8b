# Checks each pull request against the committed standard. Copy it to .github/workflows/, and edit the marked lines.
name: parity

on: pull_request

permissions:
  contents: read

concurrency:
  group: parity-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    # Edit: the runner class that the standard was recorded on.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Edit: install your stack and paritycheck.
      - name: Install
        run: pip install -r requirements.txt
      # Edit: your short training run.
      - name: Capture
        run: paritycheck dump --out "$RUNNER_TEMP/dump" -- python train.py
      # Hosted runners' CPUs vary. On one kind of machine, drop --portable to check bit for bit.
      - name: Compare
        run: >
          paritycheck compare "$RUNNER_TEMP/dump" --standard standards/train.json --portable
          --markdown "$GITHUB_STEP_SUMMARY" --junit reports/parity.xml --html reports/parity.html
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: parity-reports
          path: reports
