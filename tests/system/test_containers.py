"""The Dockerfile and the Compose file, checked without a Docker engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]

# What Compose does: start the service, wait for its health check, and run the harness against it.
INSIDE = """
set -e
test "$(id -u)" = 10001
if healthcheck; then exit 1; fi
export KERNELSERVE_TOKEN=secret KERNELSERVE_HOST=127.0.0.1
kernelserve serve --allow-kernels --log-level warning &
trap "kill $!; wait" EXIT
for _ in $(seq 120); do healthcheck 2>/dev/null && break; sleep 0.5; done
healthcheck
kernelserve check --quick --url "http://127.0.0.1:$KERNELSERVE_PORT" --junit /reports/junit.xml
grep -c '<testcase' /reports/junit.xml
kernelserve cache list
cat > /tmp/job.toml <<END
source = "__global__ void f(int* y) { *y = 7; }"
outputs.y = { shape = [], dtype = "int32" }
launches = [{ kernel = "f", grid = 1, block = 1, args = ["y"] }]
expected.y = 7
END
kernelserve evaluate /tmp/job.toml --url "http://127.0.0.1:$KERNELSERVE_PORT"
"""


def tool(name, **variables):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")

    def run(*arguments):
        done = subprocess.run(
            [name, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


def test_hadolint_finds_nothing():
    assert tool("hadolint")("Dockerfile") == ""


@pytest.mark.parametrize(
    ("options", "suffix", "target"), [((), "", "rocm"), (("--profile", "cpu"), "-cpu", "cpu")]
)
def test_compose_runs_a_service_and_then_its_harness(options, suffix, target):
    compose = tool("docker-compose", RENDER_GID="993")
    services = json.loads(compose(*options, "config", "--format", "json"))["services"]
    service, harness = services.pop(f"kernelserve{suffix}"), services.pop(f"harness{suffix}")
    assert not services
    assert service["build"]["target"] == harness["build"]["target"] == target
    assert harness["depends_on"][f"kernelserve{suffix}"]["condition"] == "service_healthy"
    assert {"--junit", f"http://kernelserve{suffix}:8000"} <= set(harness["command"])
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    assert ("/dev/kfd" in str(service.get("devices"))) == (target == "rocm")
    assert service.get("group_add") == (["video", "993"] if target == "rocm" else None)


def test_a_rollout_outlasts_the_clusters_dns_cache():
    manifest = (ROOT / "deploy/kubernetes/replicas.yaml").read_text()
    for setting in ("minReadySeconds", "initialDelaySeconds"):
        assert int(re.search(rf"^ +{setting}: (\d+)", manifest, re.M)[1]) > 30


def test_the_images_pin_every_requirement():
    lines = (ROOT / "docker/constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in project["dependencies"] + project["optional-dependencies"]["cuda"]:
        requirement = Requirement(line)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_cpu_image_passes_the_harness(tmp_path):
    """Needs root, a few minutes, and a base such as `debootstrap bookworm FOLDER` makes."""
    run = tool("buildah", STORAGE_DRIVER="vfs", BUILDAH_ISOLATION="chroot", BUILDAH_FORMAT="docker")
    if not (base_folder := os.environ.get("KERNELSERVE_TEST_BASE_IMAGE")):
        pytest.skip("KERNELSERVE_TEST_BASE_IMAGE does not name a folder that holds a Debian system")

    def buildah(*arguments):
        return run("--root", tmp_path / "root", "--runroot", tmp_path / "run", *arguments)

    try:
        base = buildah("from", "scratch")
        buildah("add", base, base_folder, "/")
        buildah("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
        buildah("commit", "--rm", base, "base")
        arguments = ("--target", "cpu", "--build-arg", "CPU_BASE=localhost/base")
        buildah("build", "--pull-never", *arguments, "--tag", "cpu", ".")
        config = json.loads(buildah("inspect", "--type", "image", "cpu"))["Docker"]["config"]
        assert config["Healthcheck"]["Test"] == ["CMD", "healthcheck"]
        assert "/cache" in config["Volumes"]
        # The container shares this machine's network.
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = f"KERNELSERVE_PORT={free.getsockname()[1]}"
        container = buildah("from", "--pull-never", "localhost/cpu")
        output = buildah("run", "--env", port, container, "--", "sh", "-c", INSIDE)
        print(output)
        assert "kernelserve is serving cpu" in output
        assert "passed on cpu" in output
        assert "kernels in /cache/kernelserve" in output
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all")


def test_the_images_get_the_file_that_the_package_links_to():
    target = (ROOT / "service/kernelserve_cli/replicas/haproxy.cfg").resolve()
    kept = f"!{target.relative_to(ROOT.resolve())}"
    assert kept in (ROOT / ".dockerignore").read_text().splitlines()
