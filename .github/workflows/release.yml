# Nothing is published until everything has been built, and no job that compiles holds a credential to publish.
# docs/installing.md lists the repository's settings.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

defaults:
  run:
    # Naming the shell turns on `pipefail`.
    shell: bash

jobs:
  chart:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/check-tag "$GITHUB_REF_NAME"
      - name: Point the chart at the published image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          IMAGE: ${{ vars.IMAGE_REPOSITORY }}
        run: |
          values=charts/mcp-sidecar/values.yaml
          sed -i -e '/# No image is published/d' -e "s|^  repository: mcp-sidecar$|  repository: $IMAGE|" "$values"
          grep -qxF "  repository: $IMAGE" "$values"
      - run: helm package charts/mcp-sidecar --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-chart
          path: dist
          if-no-files-found: error

  binaries:
    # A wrong tag fails there, before the long builds start.
    needs: chart
    strategy:
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
          - { target: aarch64-apple-darwin, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          maturin-version: v1.17.1
          rust-toolchain: "1.95"
          target: ${{ matrix.target }}
          # Linux builds run in a container with this glibc, so that they work on older systems than the runner.
          manylinux: "2_28"
          args: --profile dist --out wheels
      - name: Install the wheel, call a tool, and archive the same binary
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index wheels/*.whl
          binary=$RUNNER_TEMP/venv/bin/mcp-sidecar
          "$binary" call --config proxy-config.example.json demo__echo '{"text": "hello"}' | grep hello
          scripts/archive "$binary" "$TARGET" dist
          cp wheels/*.whl dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.target }}
          path: dist
          if-no-files-found: error

  images:
    needs: chart
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build and start both images
        run: |
          for stage in minimal runtimes; do
            docker build --target "$stage" --tag "mcp-sidecar:$stage-$ARCH" .
            docker run --rm --network none "mcp-sidecar:$stage-$ARCH" --version
          done
          docker save --output "$ARCH.tar" "mcp-sidecar:minimal-$ARCH" "mcp-sidecar:runtimes-$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: images-${{ matrix.arch }}
          path: ${{ matrix.arch }}.tar
          if-no-files-found: error

  publish-release:
    needs: [binaries, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes

  publish-wheels:
    needs: [binaries, images]
    if: vars.PUBLISH_WHEELS == 'true'
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      # Trusted publishing takes this in place of a stored token.
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: mkdir wheels && mv dist/*.whl wheels
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels

  publish-images-and-chart:
    needs: [binaries, images]
    if: vars.IMAGE_REPOSITORY != ''
    runs-on: ubuntu-24.04
    environment: registry
    env:
      IMAGE: ${{ vars.IMAGE_REPOSITORY }}
      CHARTS: ${{ vars.CHART_REPOSITORY }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: images-*
          merge-multiple: true
      - uses: actions/download-artifact@v5
        with:
          name: dist-chart
      - name: Push the images
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          docker load --input amd64.tar
          docker load --input arm64.tar
          # push STAGE TAG
          push() {
            for arch in amd64 arm64; do
              docker tag "mcp-sidecar:$1-$arch" "$IMAGE:$2-$arch"
              docker push "$IMAGE:$2-$arch"
            done
            docker buildx imagetools create --tag "$IMAGE:$2" "$IMAGE:$2-amd64" "$IMAGE:$2-arm64"
          }
          push minimal "${GITHUB_REF_NAME#v}"
          push runtimes "${GITHUB_REF_NAME#v}-runtimes"
      - name: Push the chart
        if: vars.CHART_REPOSITORY != ''
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          helm registry login "${CHARTS%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm push mcp-sidecar-*.tgz "oci://$CHARTS"
