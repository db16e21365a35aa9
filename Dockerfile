# syntax=docker/dockerfile:1
#
#   docker build -t mcp-sidecar .                              the proxy alone, for remote servers
#   docker build -t mcp-sidecar:runtimes --target runtimes .   with Node and uv, for npx and uvx servers

FROM rust:1.95-bookworm AS build
WORKDIR /src
RUN rustup component add llvm-tools
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    scripts/build-dist && cp target/dist/mcp-sidecar .

# The minimal image's files: the binary, its libraries, CA certificates, and what scanners need to identify them.
RUN <<ROOTFS
set -eu
mkdir -p rootfs/etc rootfs/var/lib/dpkg/status.d
install -D mcp-sidecar rootfs/usr/local/bin/mcp-sidecar
cp --parents --dereference $(ldd mcp-sidecar | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt /etc/os-release rootfs
for package in libc6 libgcc-s1 ca-certificates; do dpkg --status $package > rootfs/var/lib/dpkg/status.d/$package; done
echo 'hosts: files dns' > rootfs/etc/nsswitch.conf
install -d -m 1777 rootfs/tmp
install -d -m 775 state/mcp-sidecar
ROOTFS


# OpenShift runs an image as any user id, in group 0. So in both images that group may write what the user may.
FROM node:22-bookworm-slim AS runtimes
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git python3 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 mcp \
    && useradd --uid 65532 --gid 65532 --no-create-home --home-dir /tmp mcp \
    && install -d -o mcp -g 0 -m 775 /var/lib/mcp-sidecar /opt/mcp-sidecar
COPY --from=astral/uv:0.9 /uv /uvx /usr/local/bin/
COPY --from=build /src/mcp-sidecar /usr/local/bin/
# npx and uvx download into HOME, and /tmp is the one place that is writable under a read-only root.
# USER names an id that /etc/passwd doesn't have.
ENV HOME=/tmp \
    USER=mcp \
    MCP_SIDECAR_CONFIG=/etc/mcp-sidecar/proxy-config.json \
    MCP_SIDECAR_STATE_DIR=/var/lib/mcp-sidecar
USER 65532:65532
WORKDIR /tmp
EXPOSE 7300 7301
ENTRYPOINT ["mcp-sidecar"]
CMD ["serve", "--listen", "0.0.0.0:7300", "--ops-listen", "0.0.0.0:7301"]


FROM scratch AS minimal
COPY --from=build /src/rootfs /
COPY --from=build --chown=65532:0 /src/state /var/lib
ENV PATH=/usr/local/bin \
    HOME=/tmp \
    MCP_SIDECAR_CONFIG=/etc/mcp-sidecar/proxy-config.json \
    MCP_SIDECAR_STATE_DIR=/var/lib/mcp-sidecar
# A number, or Kubernetes can't tell that it isn't root.
USER 65532:65532
EXPOSE 7300 7301
ENTRYPOINT ["mcp-sidecar"]
CMD ["serve", "--listen", "0.0.0.0:7300", "--ops-listen", "0.0.0.0:7301"]
