# Tests a tag, and then publishes the image, its SBOMs, the chart and kubectl weft. The repository
# needs the variable REGISTRY (HOST[/PATH]) and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      # The lab makes namespaces and cgroups, and loads BPF programs.
      options: --privileged --init
    steps:
      # With git installed, the checkout has the history from which the upgrade tests build.
      - run: apt-get update && apt-get install -y --no-install-recommends git ca-certificates
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/setup-go@v5
        with:
          go-version-file: test/upstream/go.mod
          cache: false
      # tools/setup takes Kubernetes, Helm and Ruff from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  image:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container: debian:12
    steps:
      - uses: actions/checkout@v4
      - run: test "$GITHUB_REF_NAME" = "v$(cat VERSION)"
      - run: tools/setup build image && make -j"$(nproc)" image
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: build/images/weft.tar

  cli:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends make ca-certificates
      - uses: actions/checkout@v4
      # tools/setup takes Zig from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make -j"$(nproc)" dist-cli RELEASE_URL="$URL"
        env:
          URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
      - uses: actions/upload-artifact@v4
        with:
          name: cli
          path: build/dist

  # The lab has no Mac and no real Windows, so each archive must at least start on its own system.
  cli-starts:
    needs: cli
    strategy:
      matrix:
        include:
          - {runner: macos-15, unpack: tar -xzf *-darwin-arm64.tar.gz}
          - {runner: macos-15-intel, unpack: tar -xzf *-darwin-amd64.tar.gz}
          - {runner: windows-2025, unpack: 7z x *-windows-amd64.zip}
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: cli
      - run: ${{ matrix.unpack }}
      - run: test "$(./kubectl-weft version)" = "weft ${GITHUB_REF_NAME#v}"

  publish:
    needs: [test, image, cli-starts]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: ubuntu-*
          path: build/images
      - uses: actions/download-artifact@v4
        with:
          name: cli
          path: build/dist
      - run: sudo tools/setup push
      - name: Log in
        env:
          NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          skopeo login --username "$NAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
          helm registry login --username "$NAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
      - run: tools/image/push.py "$REGISTRY" build/images/*/weft.tar >build/digests.txt
      - run: make dist
      - run: gh release create "$GITHUB_REF_NAME" build/weft-*.tar.gz build/digests.txt build/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
