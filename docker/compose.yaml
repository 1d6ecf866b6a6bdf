# A server, and this machine's GPUs as its Ray worker. From the repository's root:
#   export MOETUNE_TOKEN=$(openssl rand -hex 32) RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml --profile nvidia up --build    # or: --profile amd
name: moetune

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to a secret that the nodes share}
  # The images' Pythons seldom agree on the patch version.
  RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL: minor
  RAY_USAGE_STATS_ENABLED: "0"

x-worker: &worker
  command: [ray, start, "--address=server:6379", --block]
  environment: *ray
  depends_on:
    server: {condition: service_healthy}
  init: true
  # A worker ends when it loses the server, and so joins the next one.
  restart: unless-stopped
  shm_size: 4gb
  volumes:
    - triton-cache:/root/.triton
    - aiter-cache:/cache

services:
  server:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        PYTHON: ${WORKER_PYTHON:-3.12}
    # A Ray driver must run on a node, so this container is the head, with nothing to measure on.
    command:
      - sh
      - -c
      - >-
        ray start --head --port=6379 --num-cpus=0 --num-gpus=0
        --include-dashboard=false --object-store-memory=200000000
        && exec moetune serve --host 0.0.0.0 --ray auto
    environment:
      <<: *ray
      MOETUNE_TOKEN: ${MOETUNE_TOKEN:?set MOETUNE_TOKEN to the secret that clients will send}
    init: true
    ports:
      - ${MOETUNE_ADDRESS:-127.0.0.1}:8000:8000
    restart: unless-stopped
    shm_size: 256mb
    stop_grace_period: 30s
    volumes:
      - database:/data

  nvidia:
    <<: *worker
    profiles: [nvidia]
    build:
      context: ..
      dockerfile: docker/Dockerfile.worker
      args:
        BASE: ${WORKER_IMAGE:-vllm/vllm-openai:v0.36.0}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  amd:
    <<: *worker
    profiles: [amd]
    build:
      context: ..
      dockerfile: docker/Dockerfile.worker
      args:
        BASE: ${WORKER_IMAGE:-vllm/vllm-openai-rocm:latest}
    devices: [/dev/kfd, /dev/dri]
    group_add: [video]

volumes:
  aiter-cache:
  database:
  triton-cache:
