#!/bin/sh
# Turns a Debian or Ubuntu image into a kernelserve image: install.sh REQUIREMENT [APT PACKAGE...]
set -eu
cd "$(dirname "$0")/.."
requirement=$1
shift

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates haproxy libseccomp2 python3 python3-venv "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/kernelserve
/opt/kernelserve/bin/pip install --no-cache-dir --constraint docker/constraints.txt "$requirement"
install -m 755 docker/healthcheck.py /opt/kernelserve/bin/healthcheck

groupadd --gid 10001 kernelserve
useradd --uid 10001 --gid 10001 --groups video --create-home --no-log-init kernelserve
install -d -o kernelserve -g kernelserve /cache /reports
