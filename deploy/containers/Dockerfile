# Build from the repository root. The default is the agent image; --build-arg EXTRAS=hub builds the hub image.
FROM python:3.14-slim
ARG EXTRAS=device
COPY . /source
RUN pip install --no-cache-dir "/source[$EXTRAS]" \
    && useradd --uid 1000 --groups video --create-home acclimate \
    && install --directory --owner acclimate --mode 700 /state
USER acclimate
ENV ACCLIMATE_DIR=/state XDG_CACHE_HOME=/state/cache
VOLUME /state
ENTRYPOINT ["acclimate"]
CMD ["agent"]
