# Runs `cargo test`. The lints and the end-to-end tests are in .ci/run, which needs Debian.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      # A failure on one system says little about the other.
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - name: Install PostgreSQL, and fail the tests that would be skipped without it
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes postgresql
          echo REQUIRE_POSTGRES=1 >>"$GITHUB_ENV"
      - run: cargo test --locked --no-fail-fast
