# From the repository's root:
#   docker build -f deploy/Dockerfile -t foveate:cpu .
#   docker build -f deploy/Dockerfile -t foveate:cuda --build-arg TORCH_BACKEND=cu130 .
# torch's CUDA wheels include the CUDA libraries, so both images have the same base.
ARG TORCH_BACKEND=cpu

FROM python:3.11-bookworm AS build
ENV VIRTUAL_ENV=/opt/foveate
ENV PATH="$VIRTUAL_ENV/bin:$PATH"
# Pods cannot write bytecode, so without this every Ray actor would recompile torch's modules.
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
RUN python -m venv "$VIRTUAL_ENV" && "$VIRTUAL_ENV/bin/pip" install --no-cache-dir uv==0.13.15

ARG TORCH_BACKEND
ARG TORCH_VERSION=2.13.0
RUN uv pip install --torch-backend "$TORCH_BACKEND" "torch==$TORCH_VERSION"

# Keep this equal to rayVersion in kubernetes/base/cluster/cluster.yaml.
ARG RAY_VERSION=2.61.0
WORKDIR /source
COPY . .
RUN uv pip install . "torch==$TORCH_VERSION" "ray==$RAY_VERSION"
# The install succeeds even if the extension does not compile. -I keeps the source off the path.
RUN python -I -c "import foveate.models.kernels._cpu"

FROM python:3.11-slim-bookworm
ARG TORCH_BACKEND
# KubeRay's default probe of a Serve worker calls wget. Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && if [ "$TORCH_BACKEND" != cpu ]; then \
        apt-get install -y --no-install-recommends gcc libc6-dev; \
    fi \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --user-group --create-home foveate \
    && install -d -o foveate -g foveate /models
COPY --from=build /opt/foveate /opt/foveate
# Some clusters mount the GPU driver in /usr/local/nvidia without adding it to the library path.
ENV PATH="/opt/foveate/bin:$PATH" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HF_HOME=/models \
    RAY_USAGE_STATS_ENABLED=0
USER 1000:1000
WORKDIR /home/foveate
EXPOSE 8000
ENTRYPOINT ["foveate"]
CMD ["serve", "--host", "0.0.0.0"]
