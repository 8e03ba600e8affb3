# docs/scaling.md says how to build and run this image.
FROM python:3.12-slim

# Triton compiles a small C launcher for each kernel when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

# torch has a layer of its own, so that a change to the source does not download it again.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

ARG EXTRAS=ray
COPY . /src
RUN pip install "/src${EXTRAS:+[$EXTRAS]}"

RUN useradd --create-home --uid 1000 structgen && install -d -o structgen /cache
USER structgen
WORKDIR /home/structgen
ENV HF_HOME=/cache
VOLUME /cache

EXPOSE 30000
HEALTHCHECK --start-period=10m --timeout=10s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:30000/health')"]
ENTRYPOINT ["structgen", "serve", "--host", "0.0.0.0"]
