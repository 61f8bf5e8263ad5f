name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Mondays, with the newest release of every package
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      VERSIONS: ${{ github.event_name != 'schedule' && 'constraints.txt' || '' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Remove the upper bounds from the requirements
        if: github.event_name == 'schedule'
        run: |
          perl -pi.bak -e 's/,<\d+/,<999/' requirements.txt requirements-dev.txt
          echo TORCH=torch >> "$GITHUB_ENV"
      - name: Run the demo and every script with requirements.txt alone
        run: .ci/as-a-user
      - name: Test
        if: ${{ !cancelled() && runner.os != 'Windows' }}
        run: make test
      - name: Test, without make
        if: ${{ !cancelled() && runner.os == 'Windows' }}
        run: |
          python -m pip install -r requirements-dev.txt ${VERSIONS:+-c "$VERSIONS"}
          python -m pytest --numprocesses auto --dist worksteal
        env:
          OMP_NUM_THREADS: "1"
      - name: Lint
        if: ${{ !cancelled() && runner.os == 'Linux' && github.event_name != 'schedule' }}
        run: make lint
