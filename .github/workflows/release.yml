# Publishes the image, its SBOMs and the chart for a tag. The repository needs the variable
# REGISTRY (HOST[/PATH]) and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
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
    needs: image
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
