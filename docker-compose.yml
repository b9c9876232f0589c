# On a ROCm node:  export RENDER_GID=$(getent group render | cut -d: -f3)
#   serve          docker compose up -d kernelserve
#   on every GPU   KERNELSERVE_DEVICE=hip:all docker compose up -d kernelserve
#   test the GPU   docker compose up --exit-code-from harness
# With no GPU:     docker compose --profile cpu up --exit-code-from harness-cpu
name: kernelserve

x-rocm: &rocm
  profiles: ["", rocm] # The empty name is the profile in force when none is chosen.
  build: { context: ., target: rocm }

x-cpu: &cpu
  profiles: [cpu]
  build: { context: ., target: cpu }

x-service: &service
  # The port is open to this host alone. Set KERNELSERVE_TOKEN before you open it wider.
  ports: ["127.0.0.1:${KERNELSERVE_PORT:-8000}:8000"]
  environment: &access
    KERNELSERVE_TOKEN: ${KERNELSERVE_TOKEN:-}
    KERNELSERVE_NO_AUTH: "true" # A token, if there is one, is still required.
  volumes: ["cache:/cache"]
  restart: unless-stopped # After a fatal GPU error the process exits, to be started again.
  stop_grace_period: 45s
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-harness: &harness
  environment:
    KERNELSERVE_TOKEN: ${KERNELSERVE_TOKEN:-}
  volumes: ["reports:/reports"]
  healthcheck: { disable: true }

services:
  kernelserve:
    <<: [*rocm, *service]
    environment:
      <<: *access
      KERNELSERVE_DEVICE: ${KERNELSERVE_DEVICE:-hip}
    devices: [/dev/kfd, /dev/dri]
    # The render group's number differs from host to host.
    group_add: [video, "${RENDER_GID:-109}"]

  harness:
    <<: [*rocm, *harness]
    command: check --url http://kernelserve:8000 --junit /reports/junit.xml
    depends_on:
      kernelserve: { condition: service_healthy }

  kernelserve-cpu:
    <<: [*cpu, *service]

  harness-cpu:
    <<: [*cpu, *harness]
    command: check --url http://kernelserve-cpu:8000 --junit /reports/junit-cpu.xml
    depends_on:
      kernelserve-cpu: { condition: service_healthy }

volumes:
  cache:
  reports:
