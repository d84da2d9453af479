name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: .ci/run ${{ matrix.stages }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Every change passes the gate. The long checks run each night, or on request.
        stages: ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name) && '[""]' || '["all", "test-tpu"]') }}
    env:
      # Set this repository variable to PyTorch's CPU index to spare several GB of CUDA libraries.
      TORCH_INDEX: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: | # The last is the default. The newest JAX needs the other.
            3.13
            3.11
      - run: .ci/run ${{ matrix.stages }}
