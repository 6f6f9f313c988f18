# docker build --tag tokenmill .
# For NVIDIA GPUs, add --build-arg EXTRAS=audio,cluster,modelscope,s3,gpu.
FROM python:3.11 AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim
ARG EXTRAS=audio,cluster,modelscope,s3
# Models may come from git, KubeRay's default probes use wget, and Triton needs a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc git git-lfs libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRAS]"
RUN useradd --uid 1000 --create-home tokenmill && install --directory --owner tokenmill /cache
USER 1000
WORKDIR /home/tokenmill
ENV HF_HOME=/cache/huggingface MODELSCOPE_CACHE=/cache/modelscope \
    TOKENMILL_HOME=/cache/tokenmill RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["tokenmill", "--help"]
