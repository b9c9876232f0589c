"""Profiles, and the tuning that they save."""

import json
import shutil
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from kernelserve import CompareRequest, DeviceError, InvalidRequest, LayernormRequest, ReduceRequest
from kernelserve_api import replies
from kernelserve_api.dtypes import DType
from kernelserve_api.replies import ProfileResult
from kernelserve_api.requests import ProfileRequest
from kernelserve_cli.profile import print_report
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations import plan_request, plan_views
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.cpu import CpuReductions
from kernelserve_kernels.profiler import Profiler, workload
from kernelserve_kernels.reference import compare, expect

FACTS = Facts("hip:0", "AMD Instinct MI300X", "gfx942", 64, 304, 2**28, 192 * 2**30)
VERSION_1 = Path(__file__).with_name("fixtures") / "tuning"


def problem(request, shape, dtype=DType.FLOAT32):
    x = Descriptor.contiguous("x", dtype, shape)
    return plan_request(FACTS, request, {"x": x}).problem


def results(steps):
    return (step for step in steps if isinstance(step, ProfileResult))


LAYERNORM = LayernormRequest(x={"ref": "x"})


def test_a_profile_ranks_checked_candidates(cpu_ks):
    seen = []
    report = cpu_ks.profile("reduce", shape=(300, 2000), op="max", axes=0, progress=seen.append)
    results = report.results
    assert report.complete
    assert [step.done for step in seen] == list(range(1, len(results) + 1))
    assert len(results) > 1
    assert report.default in {result.instance for result in results}
    assert [r.kernel_ms for r in results] == sorted(r.kernel_ms for r in results)
    for result in results:
        assert (result.ok, result.max_error) == (True, 0)
        assert result.gb_per_s == pytest.approx(301 * 2000 * 4 / result.kernel_ms / 1e6)
        assert result.copy_share == pytest.approx(result.gb_per_s / report.copy_gb_per_s)


@pytest.mark.parametrize(
    ("operation", "shape", "fields"),
    [
        ("layernorm", (40, 50, 300), {"stats": True, "residual": True, "dtype": "bfloat16"}),
        ("groupnorm", (3, 8, 20), {"groups": 2}),
        ("reduce", (50, 9, 3), {"op": "mul", "axes": (0, 2), "beta": 2, "keepdims": True}),
        ("reduce", (7, 90), {"op": "min", "indices": 1, "dtype": "uint8"}),
        ("reduce", (4, 50_000), {"op": "max", "axes": 1, "indices": 1, "pre": ["sigmoid"] * 4}),
        ("map", (1000,), {"steps": ["log", "sincos"]}),
    ],
)
def test_the_time_limit_leaves_at_least_the_default(node, operation, shape, fields):
    report = node.profile(operation, shape=shape, time_limit_s=1e-6, **fields)
    assert [(result.instance, result.ok) for result in report.results] == [(report.default, True)]


@pytest.mark.parametrize(
    ("operation", "fields"),
    [
        ("describe", {"axes": 1}),
        ("logsumexp", {"axes": 1, "keepdims": True}),
        ("compare", {"axes": 1, "atol": 1}),
        ("histogram", {"bins": 96, "range": (-1, 0.5), "axes": 1}),
        ("histogram", {"bins": 5, "axes": 1}),
        ("quantile", {"q": (0.5, 0.9), "axes": 1}),
        ("quantize", {"out_dtype": "int8", "smooth_scale": True}),
        ("quantize", {"out_dtype": "float8_e4m3fn", "group_size": 32, "scale": True}),
        ("rmsnorm", {"quantize": "int8", "stats": True}),
        ("reduce", {"op": "add", "axes": 1, "dtype": "bool"}),
        ("reduce", {"op": "max", "axes": 1, "dtype": "float8_e5m2"}),
        ("layernorm_backward", {"shape": (29, 31, 96)}),
        ("rmsnorm_backward", {}),
        ("groupnorm_backward", {"groups": 3, "shape": (7, 30, 9)}),
        ("softmax_backward", {}),
        ("batchnorm", {"running_mean": True, "running_var": True, "stats": True}),
        ("batchnorm_backward", {"training": False}),
    ],
)
def test_a_sample_of_the_slices_is_checked_whatever_the_outputs_shapes(
    engine, monkeypatch, operation, fields
):
    monkeypatch.setattr(workload, "SAMPLE_SIZE", 1000)
    fields = dict(fields)
    dtype, shape = fields.pop("dtype", "float32"), fields.pop("shape", (96, 96))
    request = ProfileRequest(operation=operation, shape=shape, dtype=dtype, fields=fields)
    assert next(results(Profiler(engine, request).steps())).ok


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"shape": (0, 4)}, "shape"),
        ({"shape": (4,), "axes": 1}, "axes"),
        ({"shape": (4,), "out_dtype": "int8"}, "out_dtype"),
        ({"shape": (4,), "instances": ["quickest"]}, "instances"),
    ],
)
def test_a_profile_is_validated(cpu_ks, fields, field):
    with pytest.raises(InvalidRequest) as refusal:
        cpu_ks.profile("layernorm", **fields)
    assert refusal.value.field == field


def test_a_candidate_that_skips_its_work_is_wrong_and_is_not_saved(engine, monkeypatch, tmp_path):
    engine.tuning = Tuning(tmp_path, engine.device.facts)
    reduce = CpuReductions.solve

    def reduce_or_idle(self, plan, problem, instance):
        name = reduce(self, plan, problem, None)
        if instance == "idle":
            plan.launches[:] = [replace(launch, blocks=0) for launch in plan.launches]
        return instance or name

    monkeypatch.setattr(CpuReductions, "solve", reduce_or_idle)
    fields = {"op": "max", "axes": 0}
    request = ProfileRequest(
        operation="reduce", shape=(300, 2000), fields=fields, instances=["busy", "idle"], save=True
    )
    profile = Profiler(engine, request)
    assert [result.ok for result in results(profile.steps())] == [True, False]
    assert profile.report().saved == "busy"


@pytest.mark.parametrize("trouble", ["compile", "launch", "fatal"])
def test_a_candidate_that_cannot_run_ends_a_profile_only_if_the_device_is_lost(
    engine, monkeypatch, caplog, trouble
):
    def fail(*_):
        engine.device.fault = "lost" if trouble == "fatal" else None
        raise DeviceError("too many registers")

    fields = {"op": "max", "axes": 0}
    profile = Profiler(engine, ProfileRequest(operation="reduce", shape=(300, 2000), fields=fields))
    measured = results(profile.steps())
    assert next(measured).ok
    owner, name = (profile.programs, "get") if trouble == "compile" else (engine.device, "submit")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        if trouble == "fatal":
            with pytest.raises(DeviceError):
                next(measured)
            return
        failed = next(measured)
    assert (failed.ok, failed.kernel_ms) == (False, np.inf)
    assert f"{failed.instance} cannot run: too many registers" in caplog.text
    assert next(measured).ok
    assert profile.report().results[-1] == failed


def test_a_profile_uses_the_device_and_the_compiler_only_where_it_says_so(engine, monkeypatch):
    """So that the service can watch every kernel for a hang, and hold up none for a compile."""
    fields = {"op": "max", "axes": 0}
    profile = Profiler(engine, ProfileRequest(operation="reduce", shape=(300, 2000), fields=fields))
    steps, need = profile.steps(), []
    while need is not None:
        if isinstance(need, list):
            wait([profile.programs.request(kernel) for kernel in need])
        with monkeypatch.context() as patch:
            patch.setattr(engine.cache, "request", None)
            if need not in ("device", "alone"):
                patch.setattr(engine.device, "submit", None)
            need = next(steps, None)
    assert [result.ok for result in profile.report().results] == [True] * profile.total


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(
    ("operation", "fields"),
    [
        ("layernorm", {"residual": True, "stats": True, "post": ["swish", "tan"]}),
        ("layernorm", {"residual": True, "stats": True}),
        ("layernorm_backward", {"dsum": True}),
        ("softmax_backward", {}),
        ("batchnorm", {"channel_axis": 0, "running_mean": True, "running_var": True}),
        ("reduce", {"op": "norm2"}),
        ("reduce", {"op": "max", "indices": 1, "pre": ["exp"]}),
    ],
)
def test_a_profile_counts_the_memory_of_its_reference(operation, fields, dtype):
    shape = (1, workload.SAMPLE_SIZE + 1)
    work = workload.Workload(
        ProfileRequest(operation=operation, shape=shape, dtype=dtype, fields=fields)
    )
    samples = {name: np.ones(tensor.shape, dtype) for name, tensor in work.tensors.items()}
    tracemalloc.start()
    try:
        for wanted in work.expected(samples).values():
            assert compare(wanted.value.astype(wanted.dtype.numpy), wanted).ok
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert work.reference_bytes / 4 < peak < work.reference_bytes


def test_tuning_survives_a_restart_and_the_clearing_of_the_cache(start_server, tmp_path):
    x = np.random.default_rng(0).random((64, 96), np.float32)
    server = start_server(cache_dir=tmp_path)
    with server.client() as ks:
        default = ks.run(LayernormRequest(x=x)).run.instance
        other = next(each.name for each in ks.instances("layernorm") if each.name != default)
        saved = ks.profile("layernorm", shape=x.shape, instances=[other], save=True).saved
        assert ks.run(LayernormRequest(x=x)).run.instance == saved != default
    server.stop()
    clear = [sys.executable, "-m", "kernelserve_service", "cache", "clear", "--cache-dir", tmp_path]
    subprocess.run(clear, check=True, capture_output=True, timeout=60)

    with start_server(cache_dir=tmp_path).client() as ks:
        assert ks.run(LayernormRequest(x=x[:1])).run.instance == saved
        assert ks.run(LayernormRequest(x=x, instance=default)).run.instance == default


def test_compare_saves_an_instance_for_its_two_types(engine, tmp_path):
    engine = type(engine)(engine.device, tmp_path)
    x = np.ones((37, 96), np.float32)
    request = ProfileRequest(
        operation="compare", shape=x.shape, instances=["cpu_rows_split"], save=True
    )
    profile = Profiler(engine, request)
    list(results(profile.steps()))
    saved = profile.report().saved

    def instance(expected):
        prepared = engine.prepare(CompareRequest(x=x, expected=expected))
        return prepared.graph.steps[0].routine.instance

    assert instance(x + 1) == saved != instance(x.astype(np.float16))


def test_a_tuned_instance_that_no_longer_exists_is_passed_over(engine, tmp_path):
    request = LayernormRequest(x=np.ones((4, 96), np.float32))
    default = engine.prepare(request).finish().runs["layernorm"]["instance"]
    Tuning(tmp_path, engine.device.facts).save("layer float32 acc=float32 rows length=96", "gone")
    restarted = type(engine)(engine.device, tmp_path)
    assert restarted.tuning.find(problem(LAYERNORM, (4, 96))) == "gone"
    assert restarted.prepare(request).graph.steps[0].routine.instance == default


def test_a_tuned_instance_whose_grid_would_be_too_large_is_passed_over():
    def instance(rows):
        x = View.of(Descriptor.contiguous("x", DType.FLOAT16, (rows, 96)))
        return plan_views(LAYERNORM, Workspace(FACTS, {"x": x}), lambda _: wide).instance

    wide = "tile_256_1x256_1x8_xk4_gk4_bk4_y4"
    assert instance(2**20) == wide != instance(2**24)


def test_after_an_inexact_pre_only_a_near_tie_may_move_the_index():
    x = np.float32([1, 2 - 2**-23, 2, 2, 1.999])
    wanted = expect("reduce", x=x, op="max", indices=1, pre=["sigmoid"])["indices"]
    assert [at for at in range(-1, 6) if compare(np.int32(at), wanted).ok] == [1, 2]


def test_a_version_1_file_is_read_by_the_device_that_it_is_for(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "tuning")
    tuning = Tuning(tmp_path, replace(FACTS, name="hip:3"))
    for shape in [(2000,), (1, 2000), (4000, 2000), (7, 9, 2000)]:
        assert tuning.find(problem(LAYERNORM, shape)) == "for-rows"
    assert tuning.find(problem(LAYERNORM, (4000, 2001))) is None
    assert tuning.find(problem(LAYERNORM, (4000, 2000), DType.FLOAT16)) is None
    assert tuning.find(problem(LayernormRequest(x={"ref": "x"}, axes=0), (2000, 8))) is None
    largest = ReduceRequest(x={"ref": "x"}, op="max", axes=0, indices=1)
    assert tuning.find(problem(largest, (4000, 2000))) == "for-columns"
    other = Tuning(tmp_path, replace(FACTS, compute_units=228))
    assert other.find(problem(LAYERNORM, (4000, 2000))) is None


@pytest.mark.parametrize(
    "damage", [b"", b'{"version": 1, "inst', b"\xff\xfe\xfd", b'{"version": 1}']
)
def test_a_damaged_file_is_set_aside(tmp_path, caplog, damage):
    path = Tuning(tmp_path, FACTS).path
    path.parent.mkdir()
    path.write_bytes(damage)
    Tuning(tmp_path, FACTS).save("key", "name")
    (aside,) = path.parent.glob("*.damaged-*")
    assert aside.read_bytes() == damage
    assert str(aside) in caplog.text
    assert json.loads(path.read_text())["instances"] == {"key": "name"}


def test_a_newer_file_is_left_alone(tmp_path):
    path = Tuning(tmp_path, FACTS).path
    path.parent.mkdir()
    path.write_text('{"version": 2}')
    with pytest.raises(InvalidRequest, match="version 2"):
        Tuning(tmp_path, FACTS).save("key", "name")
    assert path.read_text() == '{"version": 2}'


def test_nodes_that_share_a_file_keep_each_others_results(tmp_path, monkeypatch):
    # Each write leaves the others time to interfere, and none waits for a busy disk.
    monkeypatch.setattr("os.fsync", lambda descriptor: time.sleep(0.005))
    nodes = [Tuning(tmp_path, FACTS) for _ in range(8)]
    with ThreadPoolExecutor(len(nodes)) as threads:
        list(threads.map(Tuning.save, nodes, "abcdefgh", "ABCDEFGH"))
    stored = json.loads(nodes[0].path.read_text())["instances"]
    assert stored == dict(zip("abcdefgh", "ABCDEFGH", strict=True))


def test_the_command_prints_a_ranked_table(cpu_url):
    arguments = f"profile reduce --shape 300,2000 --op max --axes 0 --url {cpu_url}".split()
    command = [sys.executable, "-m", "kernelserve_service", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    rows = [line for line in done.stdout.splitlines() if "%" in line]
    assert len(rows) == len(done.stderr.splitlines()) > 1
    assert sum(" * " in row for row in rows) == 1


def test_the_table_shows_shares_as_bars_and_says_what_went_wrong(capsys):
    def result(instance, ms, ok):
        figures = {"kernel_ms": ms, "gb_per_s": 100 / ms, "copy_share": 1 / ms, "max_error": 0}
        return replies.ProfileResult(instance=instance, ok=ok, **figures)

    results = [result("a", 1, False), result("b", 2, True), result("c", np.inf, False)]
    report = replies.Profile(
        device="cpu", copy_gb_per_s=100, default="b", complete=True, results=results
    )
    print_report(Console(force_terminal=False), "map", report, wanted_saving=True)
    text = capsys.readouterr().out
    assert [line.split() for line in text.splitlines()[3:6]] == [
        ["a", "1", "100.0", "100%", "█" * 12, "0.0e+00", "WRONG"],
        ["b", "*", "2", "50.0", "50%", "█" * 6, "0.0e+00"],
        ["c", "FAILED"],
    ]
    assert "Nothing was saved" in text
