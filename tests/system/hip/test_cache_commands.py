"""`kernelserve cache`."""

import re

import numpy as np
import pytest

from kernelserve import InvalidRequest, MapRequest
from kernelserve_api.dtypes import DType
from kernelserve_cli import cache as commands
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.operations import OPERATIONS
from kernelserve_kernels.profiler import ahead_of_time


@pytest.mark.parametrize(("version", "target", "units"), [(6, "gfx90a", 110), (7, "gfx950", 256)])
def test_a_node_starts_warm_from_a_build(
    kernelserve, rocm_of, stand_in_for, start_server, tmp_path, capsys, version, target, units
):
    where = ("--cache-dir", tmp_path)
    only = ("--operation", "map", "--dtype", "float16")
    build = ("cache", "build", "--arch", f"{target}:xnack-")
    table = kernelserve(rocm_of(version), *build, *only, *where)
    assert re.search(r"VGPRs +SGPRs +LDS +spills +scratch", table)
    rows = re.findall(r"^ +\d+/\d+ +[1-9]\d* +[1-9]\d* +\d+ +0 +0 +compiled", table, re.MULTILINE)
    assert f"{len(rows)} newly compiled, 0 with spills" in table
    listing = kernelserve({}, "cache", "list", *where)
    assert listing.count(f" {target} ") == len(rows) > 1

    node = stand_in_for(f"{target}:sramecc+:xnack+", version) | {"STAND_IN_COMPUTE_UNITS": units}
    with start_server(device="hip", env=node, cache_dir=tmp_path).client() as client:
        x = np.zeros((16, 4096), np.float16)
        result = client.run(MapRequest(x=x, steps=["exp"]))
    assert result.run.cache == "disk"
    assert (result.outputs["y"] == 1).all()
    commands.list_entries(tmp_path)
    assert capsys.readouterr().out.count(f" {target} ") == len(rows)

    tuning = tmp_path / "tuning" / "results.json"
    tuning.parent.mkdir(exist_ok=True)
    tuning.write_text("{}")
    assert "deleted" in kernelserve({}, "cache", "clear", *where)
    commands.list_entries(tmp_path)
    assert capsys.readouterr().out.startswith("0 kernels")
    assert tuning.exists()


def test_a_build_covers_every_number_of_compute_units():
    built = ahead_of_time.common_kernels("gfx942", dtypes=[DType.FLOAT16])
    real = (6, 14, 20, 28, 30, 38, 40, 60, 76, 80, 104, 110, 120, 152, 228, 304)
    gpus = [Facts("hip:0", "", "gfx942", 64, n, 256 << 20, 1 << 37) for n in real]
    requests = list(ahead_of_time.typical_requests())
    assert {request.operation for request in requests} == OPERATIONS.keys()
    for request in requests:
        assert set(ahead_of_time.kernels_of(request, DType.FLOAT16, gpus)) <= set(built)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--arch", "gfx9ff"), "for gfx9ff (failed|crashed)"),
        (("--arch", "gfx942", "--cache-dir", "/dev/null/cache"), "cannot write to the cache"),
    ],
)
def test_a_build_that_cannot_work_says_why(kernelserve, rocm, tmp_path, options, message):
    only = ("--operation", "map", "--cache-dir", tmp_path)
    error = kernelserve(rocm, "cache", "build", *only, *options, status=1)
    assert re.search(f"^error: .*{message}", error, re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": ["sm_90"]}, "not an AMD architecture"),
        ({"arch": ["gfx942"], "dtype": ["int8"]}, "not one of float16"),
    ],
)
def test_a_build_s_options_are_checked(tmp_path, options, message):
    with pytest.raises(InvalidRequest, match=message):
        commands.build(**options, cache_dir=tmp_path)
