FROM python:3.12.11-slim-bookworm AS build
ARG TORCH_BACKEND=cpu
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN pip install uv==0.13.15 && uv venv /opt/draftwire
ENV VIRTUAL_ENV=/opt/draftwire UV_COMPILE_BYTECODE=1
WORKDIR /source
# The dependencies get a layer of their own, which a change to the code leaves cached.
COPY pyproject.toml constraints.txt ./
RUN uv pip install --torch-backend "$TORCH_BACKEND" -c constraints.txt -r pyproject.toml
COPY . .
# The kernels are optional for pip, but an image without them would be slow for no reason.
RUN uv pip install --no-deps . && /opt/draftwire/bin/python -P -c "import draftwire.runtime.backends.cpu._kernels"

FROM python:3.12.11-slim-bookworm
ARG TORCH_BACKEND=cpu
# Triton compiles a small C launcher for each kernel when it first runs.
RUN [ "$TORCH_BACKEND" = cpu ] || { apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev; }
RUN useradd --uid 10001 --create-home draftwire \
    && install -d -o draftwire -m 700 /data/models /data/checkpoints
COPY --from=build /opt/draftwire /opt/draftwire
ENV PATH=/opt/draftwire/bin:$PATH HF_HOME=/data/models
# A container's own files do not outlast it, so repacked weights would only fill its disk.
ENV DRAFTWIRE_VERIFIER_WEIGHT_CACHE_BUDGET=0
USER 10001
ENTRYPOINT ["draftwire"]
