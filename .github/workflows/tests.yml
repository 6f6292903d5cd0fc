name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Tests mount a /dev/shm of their own, and act as other users.
      - name: Run every test, as root
        run: sudo env "PATH=$PATH" CI=true .ci/run
