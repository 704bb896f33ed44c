# Tests a tag, and then publishes the image, its SBOMs and the chart. The repository needs the
# variable REGISTRY (HOST[/PATH]) and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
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

  publish:
    needs: [test, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: build/images
      - run: sudo tools/setup push
      - name: Log in
        env:
          NAME: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          skopeo login --username "$NAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
          helm registry login --username "$NAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
      - run: tools/image/push.py "$REGISTRY" build/images/*/weft.tar >build/digests.txt
      - run: make dist && gh release create "$GITHUB_REF_NAME" build/weft-*.tar.gz build/digests.txt
        env:
          GH_TOKEN: ${{ github.token }}
