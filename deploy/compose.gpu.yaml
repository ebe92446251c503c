# docker compose -f compose.yaml -f deploy/compose.gpu.yaml up --build
# The verifier takes the first GPU and the drafter the last, so they share one only if there is no other.
x-gpu: &gpu
  image: draftwire:0.1.0-cuda
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  drafter:
    <<: *gpu
    environment:
      DRAFTWIRE_DRAFTER_DEVICE: ${DRAFT_DEVICE:-cuda:last}
  verifier:
    <<: *gpu
    build:
      args:
        TORCH_BACKEND: cu130
    environment:
      DRAFTWIRE_VERIFIER_DEVICE: ${TARGET_DEVICE:-cuda}
