# Any base with Python 3.11 or later, its venv module, and glibc, which NVIDIA's driver library needs.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# For the limiter. A base that is not of Debian's family must bring its own compiler.
RUN command -v cc || { apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev; }
WORKDIR /src
# pip lives in an environment of its own, so the image's has no installer.
RUN python3 -m venv /tools && python3 -m venv --without-pip /opt/gpuslice
COPY requirements.lock ./
RUN /tools/bin/pip --python /opt/gpuslice/bin/python install --no-deps --only-binary :all: -r requirements.lock
COPY . .
RUN /tools/bin/pip wheel --no-deps --wheel-dir /dist . \
    && /tools/bin/pip --python /opt/gpuslice/bin/python install --no-deps /dist/*.whl
# Each platform compiles its own library. -P picks the installed package, not the sources in this folder.
RUN /opt/gpuslice/bin/python -P -m gpuslice.limiter.build \
    && /opt/gpuslice/bin/python -P -m gpuslice.limiter.portability

FROM ${BASE}
LABEL org.opencontainers.image.title="gpuslice" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["gpuslice"]
