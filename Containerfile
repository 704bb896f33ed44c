# The same files as `make image`, for amd64 and arm64:
#   podman build --platform linux/amd64,linux/arm64 --manifest weft .
ARG BUILDER=debian:12

FROM ${BUILDER} AS build
WORKDIR /weft
COPY tools/setup tools/
COPY tools/image/apt.sh tools/image/
RUN tools/setup build
COPY . .
RUN make -j"$(nproc)" BUILD=/build && tools/image/root /build /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
LABEL org.opencontainers.image.title=weft org.opencontainers.image.licenses=Apache-2.0
CMD ["weftd"]
