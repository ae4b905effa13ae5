FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path crates/weirline-cli --features otlp --root /out

FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libssl3 tzdata zlib1g \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/bin/weirline /usr/local/bin/weirline
USER 65532:65532
# Mount weirline.toml here.
WORKDIR /etc/weirline
EXPOSE 9464 9465
ENTRYPOINT ["weirline"]
CMD ["run"]
