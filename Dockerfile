# docker build -t gpupipe:0.1.0 .
#
# NVIDIA's container runtime supplies libnvidia-ml, which needs glibc. The image has no libdcgm.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --features kafka && strip target/release/gpupipe

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libssl3 \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -m 1777 /var/lib/gpupipe
COPY --from=build /src/target/release/gpupipe /usr/local/bin/gpupipe
COPY configs/ /usr/share/gpupipe/
# Any user that the container runs as can create the state folder, which only that user can read. As
# a volume, it is writable under a read-only root. Mount a named volume to keep it past the container.
ENV STATE_DIRECTORY=/var/lib/gpupipe/state
VOLUME /var/lib/gpupipe
USER 65532:65532
ENTRYPOINT ["gpupipe"]
CMD ["--help"]
