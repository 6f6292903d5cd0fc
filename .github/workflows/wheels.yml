name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - name: Build the wheel, install it where there is no compiler, and train CartPole
        run: scripts/check-install --only wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/shmreplay-*
          if-no-files-found: error

  # Only a real Arm processor can show a fault in the ordering of memory.
  soak-on-arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/soak

  release:
    if: github.ref_type == 'tag'
    needs: [wheel, soak-on-arm]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: artifacts
      # Every job has made the same sdist, so one copy stays.
      - run: mkdir dist && find artifacts -type f -exec cp {} dist \;
      - name: Check that the tag names the version
        run: test -f "dist/shmreplay-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Draft a release with the files
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
