# One image serves as the server, the Ray head and the workers. From the repository's root:
#
#   docker build -f k8s/Dockerfile -t surefoot:0.1.0 .
#
# That has torch's default build, which brings its CUDA libraries and also runs without a GPU. For
# a small CPU image, or another CUDA version, pass --build-arg TORCH_INDEX_URL=... with the index
# that PyTorch's install page gives for it. Every image of one cluster needs the same Python.
ARG PYTHON=3.11.13
FROM python:${PYTHON}-slim-bookworm

# KubeRay's probes call wget, torch.compile a C++ compiler, and pip git for a job's git URLs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 surefoot

# No virtual environment: KubeRay starts Ray from a login shell, which resets PATH.
ARG TORCH_INDEX_URL
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} \
    "$(grep '^torch==' /tmp/constraints.txt)"

COPY pyproject.toml README.md /tmp/source/
COPY platform /tmp/source/platform
COPY actors /tmp/source/actors
COPY api /tmp/source/api
COPY dashboard /tmp/source/dashboard
COPY harness /tmp/source/harness
COPY examples/demo /tmp/source/examples/demo
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt '/tmp/source[postgres,s3]' \
    && rm -rf /tmp/source

# GKE mounts the driver's libraries there, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /home/surefoot
# Without this file, a Ray head asks cloud metadata addresses where it runs.
RUN echo '{}' >ray_bootstrap_config.yaml
EXPOSE 8470
ENTRYPOINT ["tini", "--"]
CMD ["surefoot", "server", "--host", "0.0.0.0"]
