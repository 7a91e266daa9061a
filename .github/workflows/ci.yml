name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  # Builds what a release would hold, and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: "0"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    # `./dev` takes its programs from Debian's packages.
    container:
      image: rust:1.95-bookworm
      # The lab makes namespaces, mounts and tunnels.
      options: --privileged --init
      volumes:
        - /usr/local/lib/android:/unused/android
        - /usr/share/dotnet:/unused/dotnet
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Make room, and install what ./dev does not
        run: |
          find /unused -mindepth 2 -delete
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          apt-get update && apt-get install --yes --no-install-recommends python3-venv
      # A release is also held to the slow stories.
      - run: ./dev test ${{ github.ref_type == 'tag' && '--all' || '' }}

  # Real Talos, from Sidero's imager, under QEMU.
  boot:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Let the lab make its namespaces and use KVM
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo chmod 666 /dev/kvm
      - run: ./dev build
      - run: target/release/postern image build nocloud --talos v1.12.6 --agent target/agent/postern-agent
      - run: ./dev boot out/nocloud-amd64.raw.zst

  linux:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    # Its glibc is the oldest that `postern` then runs on.
    container: rust:1.95-bookworm
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$PWD"
      - run: ./dev dist
      - name: Install the package, and make the extension image with it
        run: |
          dpkg --install target/dist/*.deb
          name=postern-extension_$(postern --version | cut -d ' ' -f 2)_$ARCH
          postern image extension --agent /usr/bin/postern-agent --arch "$ARCH" --output target/extension
          cd target/dist
          tar --create --sort=name --owner=0 --group=0 --mtime=@0 --file "$name.tar" -C ../extension .
          sha256sum "$name.tar" >"$name.sha256"
      - uses: actions/upload-artifact@v7
        with:
          name: linux-${{ matrix.arch }}
          path: target/dist/
          if-no-files-found: error

  macos:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: macos-15-intel}
          - {arch: arm64, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo build --locked --release --package postern --no-default-features
      - name: Pack the CLI
        run: |
          name=postern-cli_$(target/release/postern --version | cut -d ' ' -f 2)_macos_$ARCH
          mkdir target/dist && cd target/dist
          cp ../../LICENSE ../release/
          tar -czf "$name.tar.gz" -C ../release postern LICENSE
          shasum -a 256 "$name.tar.gz" >"$name.sha256"
      - uses: actions/upload-artifact@v7
        with:
          name: macos-${{ matrix.arch }}
          path: target/dist/
          if-no-files-found: error

  # The one job that may write. It runs none of the repository's code.
  release:
    if: github.ref_type == 'tag' && github.event_name == 'push'
    needs: [test, linux, macos]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Check the files, and that the tag is their version
        run: |
          sha256sum --check ./*.sha256
          test -f "postern_${GITHUB_REF_NAME#v}_amd64.deb"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" ./* --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes
