# One replica for each GPU of a ROCm node, behind HAProxy:
#
#   export RENDER_GID=$(getent group render | cut -d: -f3) KERNELSERVE_TOKEN=...
#   docker compose -f deploy/compose.yaml up -d
#
# As it stands it uses two GPUs. For another, add a service and a REPLICA_N, up to eight.
name: kernelserve-cluster

x-environment: &environment
  KERNELSERVE_TOKEN: ${KERNELSERVE_TOKEN:?set KERNELSERVE_TOKEN to the token that callers must send}

x-replica: &replica
  build: { context: .., target: rocm }
  devices: [/dev/kfd, /dev/dri]
  group_add: [video, "${RENDER_GID:-109}"]
  volumes: ["cache:/cache"] # Shared, so that each kernel is compiled once.
  restart: unless-stopped
  stop_grace_period: 45s
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  balancer:
    image: haproxy:3.0
    ports: ["${KERNELSERVE_PORT:-8000}:8000"]
    environment:
      REPLICA_0: kernelserve-0:8000
      REPLICA_1: kernelserve-1:8000
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    restart: unless-stopped
    stop_grace_period: 45s

  kernelserve-0:
    <<: *replica
    environment:
      <<: *environment
      KERNELSERVE_REPLICA: kernelserve-0
      ROCR_VISIBLE_DEVICES: "0"

  kernelserve-1:
    <<: *replica
    environment:
      <<: *environment
      KERNELSERVE_REPLICA: kernelserve-1
      ROCR_VISIBLE_DEVICES: "1"

volumes:
  cache:
