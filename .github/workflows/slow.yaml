name: Slow tests

on:
  schedule:
    - cron: "17 2 * * 6" # Saturdays
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

jobs:
  slow:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 300 # GitHub ends a job after six hours
    strategy:
      fail-fast: false
      matrix:
        # The tier takes hours, so it is split. The last job takes every path that no other names.
        include:
          - name: batch jobs
            tests: tests/cluster/batch
          - name: cluster
            tests: tests/cluster --ignore=tests/cluster/batch
          - name: server and Kubernetes
            tests: tests/deploy
          - name: models and kernels
            tests: tests/models
          - name: end to end
            tests: tests/e2e
          - name: real-size models
            tests: tests/benchmarks
          - name: the rest
            tests: >-
              tests --ignore=tests/cluster --ignore=tests/deploy --ignore=tests/models
              --ignore=tests/e2e --ignore=tests/benchmarks
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # .ci/install gets Python and the S3 and Kubernetes programs with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # As root, since the tests of hosts and pods skip without the right to make namespaces.
      - name: Install and test
        run: |
          # shellcheck disable=SC1091
          source .ci/install
          uv pip install --quiet --group clients
          install_packages qemu-aarch64:qemu-user aarch64-linux-gnu-g++:g++-aarch64-linux-gnu
          sudo --preserve-env env "PATH=$PATH" pytest -m slow --durations=20 ${{ matrix.tests }}
