# Three targets: cpu, cuda and rocm, which is last and so the default.
# A base is any Debian or Ubuntu image whose python3 package is 3.11 or newer.
ARG CPU_BASE=debian:bookworm-slim
ARG CUDA_BASE=nvidia/cuda:13.0.0-base-ubuntu24.04
ARG ROCM_BASE=rocm/dev-ubuntu-24.04:7.2.4

FROM scratch AS source
COPY . /

FROM ${CPU_BASE} AS cpu
RUN --mount=type=bind,from=source,target=/source sh /source/docker/install.sh . g++
ENV PATH=/opt/kernelserve/bin:$PATH \
    KERNELSERVE_DEVICE=cpu \
    KERNELSERVE_HOST=0.0.0.0 \
    KERNELSERVE_CACHE_DIR=/cache/kernelserve
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["healthcheck"]
ENTRYPOINT ["kernelserve"]
CMD ["serve"]

FROM ${CUDA_BASE} AS cuda
RUN --mount=type=bind,from=source,target=/source sh /source/docker/install.sh '.[cuda]'
ENV PATH=/opt/kernelserve/bin:$PATH \
    KERNELSERVE_DEVICE=cuda \
    KERNELSERVE_HOST=0.0.0.0 \
    KERNELSERVE_CACHE_DIR=/cache/kernelserve
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["healthcheck"]
ENTRYPOINT ["kernelserve"]
CMD ["serve"]

FROM ${ROCM_BASE} AS rocm
RUN --mount=type=bind,from=source,target=/source sh /source/docker/install.sh .
ENV PATH=/opt/kernelserve/bin:$PATH \
    KERNELSERVE_DEVICE=hip \
    KERNELSERVE_HOST=0.0.0.0 \
    KERNELSERVE_CACHE_DIR=/cache/kernelserve \
    LD_LIBRARY_PATH=/opt/rocm/lib
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["healthcheck"]
ENTRYPOINT ["kernelserve"]
CMD ["serve"]
