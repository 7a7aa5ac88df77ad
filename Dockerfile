# docker build -t attnd:0.1.0 .                                 x86 or arm64, by --platform
# docker build -t attnd:0.1.0-cuda --build-arg VARIANT=cuda .   NVIDIA
# docker build -t attnd:0.1.0-rocm --build-arg VARIANT=rocm .   AMD MI300X
ARG VARIANT=cpu
ARG CPU_BASE=debian:12-slim
ARG CUDA_BUILD_BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_BASE=nvidia/cuda:13.0.1-base-ubuntu24.04
ARG ROCM_BASE=rocm/dev-ubuntu-24.04:7.0.2-complete

FROM ${CPU_BASE} AS cpu-build
FROM ${CPU_BASE} AS cpu-run

FROM ${CUDA_BUILD_BASE} AS cuda-build
FROM ${CUDA_BASE} AS cuda-run
# CUPTI reads the L2 counters. The server loads it at run time.
RUN apt-get update -qq && \
    apt-get install -y -qq --no-install-recommends \
      "cuda-cupti-$(echo "$CUDA_VERSION" | cut -d . -f 1,2 | tr . -)" && \
    dirname "$(find /usr/local/cuda/ -name 'libcupti.so.*' -print -quit)" >/etc/ld.so.conf.d/cupti.conf && \
    ldconfig && ldconfig -p | grep libcupti && \
    rm -rf /var/lib/apt/lists/*

FROM ${ROCM_BASE} AS rocm-build
FROM ${ROCM_BASE} AS rocm-run

# buildah 1.28 overlooks the default above when it works out which stages are needed.
FROM ${VARIANT:-cpu}-build AS build
ENV LANG=C.UTF-8
WORKDIR /src
COPY scripts/build scripts/install-tile scripts/lib.sh scripts/
COPY scripts/lib scripts/lib
RUN scripts/build --prepare && scripts/install-tile
COPY . .
ARG CMAKE_ARGS
ARG CMAKE_BUILD_PARALLEL_LEVEL
ARG CCACHE_DIR=/var/cache/ccache
RUN --mount=type=cache,target=/var/cache/ccache \
    CCACHE_BASEDIR=/src CMAKE_ARGS="-DATTND_TESTS=OFF -DATTND_UNITY=ON $CMAKE_ARGS" scripts/package-deb /out

FROM ${VARIANT:-cpu}-run
RUN --mount=type=bind,from=build,source=/out,target=/mnt \
    groupadd --gid 65532 attnd && \
    useradd --no-log-init --uid 65532 --gid attnd --home-dir /tmp --shell /usr/sbin/nologin attnd && \
    apt-get update -qq && \
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends /mnt/*.deb && \
    apt-get clean && rm -rf /var/lib/apt/lists/*
COPY deploy/entrypoint.sh /usr/local/bin/attnd-entrypoint
LABEL org.opencontainers.image.title=attnd org.opencontainers.image.licenses=Apache-2.0
USER 65532:65532
# At these addresses the server starts only with authentication, or with --allow-unauthenticated.
ENV ATTND_LISTEN=0.0.0.0:50051 ATTND_METRICS_LISTEN=0.0.0.0:9464 HOME=/tmp
EXPOSE 50051 9464
HEALTHCHECK --start-period=2m CMD ["bash", "-c", \
  "exec 3<>/dev/tcp/127.0.0.1/${ATTND_METRICS_LISTEN##*:} && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q '^HTTP/1.. 200' <&3"]
ENTRYPOINT ["attnd-entrypoint"]
