# From the repository's root:
#   docker build --file deploy/Dockerfile --tag inferry .
#   docker build --file deploy/Dockerfile --target demo --tag inferry-demo .

FROM rust:1.95-bookworm AS build
COPY . /src
RUN cargo install --locked --path /src --no-default-features --root /out

FROM build AS build-demo
RUN cargo install --locked --path /src --force --root /out

# The binary needs only the C library, the certificate authorities, and a home for hub downloads.
FROM build AS root
RUN mkdir -p /image/etc/ssl/certs /image/home/inferry /image/tmp \
    && ldd /out/bin/inferry | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory /image \
    && cp /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ \
    && echo 'inferry:x:65532:65532::/home/inferry:' >/image/etc/passwd \
    && chown 65532:65532 /image/home/inferry \
    && chmod 1777 /image/tmp

FROM scratch AS base
COPY --from=root /image /
USER 65532:65532
ENV HOME=/home/inferry PATH=/usr/local/bin
ENTRYPOINT ["inferry"]

FROM base AS demo
COPY --from=nats:2 /nats-server /usr/local/bin/
COPY --from=build-demo /out/bin/inferry /usr/local/bin/
CMD ["demo", "--serve"]

FROM base
COPY --from=build /out/bin/inferry /usr/local/bin/
