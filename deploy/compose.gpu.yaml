# docker compose -f compose.yaml -f deploy/compose.gpu.yaml up --build
x-gpu: &gpu
  image: draftwire:0.1.0-cuda
  build:
    args:
      TORCH_BACKEND: cu130
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }

services:
  drafter:
    <<: *gpu
    environment:
      DRAFTWIRE_DRAFTER_DEVICE: cuda
  verifier:
    <<: *gpu
    environment:
      DRAFTWIRE_VERIFIER_DEVICE: cuda
