# One image serves as the server and as the source of each worker's binary. From the repository's root:
#   docker build -f deploy/Dockerfile -t tusk .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN install -D "$(deploy/build-static)" /image/usr/local/bin/tusk \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt

FROM scratch
COPY --from=build /image/ /
ENV PATH=/usr/local/bin
USER 65532:65532
EXPOSE 1650
ENTRYPOINT ["/usr/local/bin/tusk"]
