"""The unmodified GPU backends, through their real bindings and compilers, on stand-in GPUs."""

import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import numpy as np
import pytest

from kernelserve import Client, DeviceError, OutOfMemory, ReduceRequest
from tests.held import Held
from tests.servers import ServerFailed
from tests.service.support import SUM, Wire, broadcast, eventually, get, metric, post, whole
from tests.system.hip.launcher import HERE
from tests.system.hip.pretend_gpu import STUCK

DEVICE_TESTS = ("-m", "pytest", "-q", "--no-header", "tests/conformance/devices/test_devices.py")
X = np.arange(6000, dtype=np.float32).reshape(6, 1000) % 7


def sums_are_right(client, x=X):
    return np.array_equal(client.reduce(x, "add", axes=1), x.sum(axis=1, dtype=np.float64))


@pytest.fixture
def sm_90(stand_in_for):
    pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
    return stand_in_for("sm_90")


@pytest.fixture
def fault(tmp_path):
    return tmp_path / "fault"


@pytest.fixture
def serve(start_server, gfx942, fault):
    variables = gfx942 | {"STAND_IN_FAULT": fault}
    return lambda **flags: start_server(**{"device": "hip", "env": variables} | flags)


@pytest.fixture
def on_gpu(python, gfx942, cache_dir):
    """Runs a script that has the open `device` and its stand-in `gpu()`."""
    opening = f"""
        from kernelserve_kernels.devices import open_device
        from tests.system.hip.libraries import gpu
        device = open_device("hip", {str(cache_dir)!r})
    """

    def run(script, before="", variables=gfx942):
        return python(variables, "-c", "\n".join(map(dedent, (before, opening, script)))).strip()

    return run


def test_hip_keeps_the_promises_of_a_device(python, gfx942):
    python(gfx942 | {"KERNELSERVE_TEST_DEVICES": "hip"}, *DEVICE_TESTS)


def test_cuda_keeps_the_promises_of_a_device(python, sm_90):
    python(sm_90 | {"KERNELSERVE_TEST_DEVICES": "cuda"}, *DEVICE_TESTS)


def test_hip_forwarded_to_cuda_keeps_the_promises_of_a_device(python, sm_90):
    launcher = ("-m", "tests.system.hip.over_cuda", "python")
    python(sm_90 | {"KERNELSERVE_TEST_DEVICES": "hip"}, *launcher, *DEVICE_TESTS)


def test_the_stand_in_s_command_runs_a_check(python, rocm, cache_dir):
    options = ("--quick", "--device", "hip", "--cache-dir", cache_dir)
    check = ("kernelserve", "check", "layernorm/odd-rows-float32", *options)
    assert "gfx942" in python({}, "-m", "tests.system.hip.stand_in", *check)


def test_both_operations_are_right_at_wave_32(kernelserve, rocm, stand_in_for, cache_dir):
    cases = ("layernorm/odd-rows-float32", "reduce/add-odd-rows-float32")
    options = ("--quick", "--device", "hip", "--cache-dir", cache_dir)
    assert "gfx1100" in kernelserve(stand_in_for("gfx1100"), "check", *cases, *options)


def test_auto_prefers_amd_and_the_device_survives_what_is_not_fatal(serve, fault):
    server = serve(device="auto")
    with server.client() as client:
        assert client.run(ReduceRequest(x=X, op="add", axes=1)).run.device == "hip:0"

        larger = np.tile(X, (3, 1))  # The pool has nothing of this size.
        fault.write_text("no_memory")
        with pytest.raises(OutOfMemory) as caught:
            sums_are_right(client, larger)
        assert caught.value.status == 507
        fault.unlink()
        assert sums_are_right(client, larger)

        fault.write_text("failed_launch")
        with pytest.raises(DeviceError, match=r"hipModuleLaunchKernel.*OutOfResources") as caught:
            sums_are_right(client)
        assert (caught.value.status, caught.value.code) == (500, "device_error")
        fault.unlink()
        assert sums_are_right(client)
    assert server.stop() == 0
    assert "using hip:0 (stand-in GPU, gfx942), chosen automatically" in server.log
    assert "stand-in:" not in server.log


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("poisoned", "IllegalAddress"), ("lost", "hipErrorUnknown"), ("hang", "hung")],
)
def test_after_a_fatal_fault_readiness_fails_and_the_process_exits(
    serve, fault, tmp_path, trouble, cause
):
    held = Held(tmp_path)
    server = serve(kernel_timeout_s=2, prefix=held.prefix)
    with server.client() as client:
        assert sums_are_right(client)
    assert get(f"{server.url}/readyz").status_code == 200
    fault.write_text(trouble)
    request = {"x": {"dtype": "float32", "data": X.tolist()}, "op": "add", "axes": 1}
    with ThreadPoolExecutor(1) as caller:
        doomed = caller.submit(post, f"{server.url}/v1/reduce", json=request)
        if trouble == "hang":
            eventually(lambda: STUCK in server.log)
            held.clock.advance(3)
        eventually(lambda: "exiting" in server.log and cause in server.log)
        assert get(f"{server.url}/readyz").status_code == 503
        held.clock.advance(2)
    assert doomed.exception() or doomed.result().is_server_error
    assert server.wait() == 70


def test_copies_move_while_another_job_s_kernel_runs(serve, fault):
    server = serve(drain_timeout_s=0.1)
    with server.client() as client:
        job = SUM | {"x": broadcast(1 << 22, dtype="float64")}
        post(f"{server.url}/v1/reduce", json=job).raise_for_status()  # which compiles it
        fault.write_text("hang")
        with Wire(server, whole("/v1/reduce", job)):
            eventually(lambda: STUCK in server.log)
            assert np.array_equal(client.put(X).numpy(), X)


def test_a_batch_waits_for_the_gpu_once_and_flushes_its_caches_once(python, gfx942, cache_dir):
    script = f"""if True:
        import numpy as np
        from pathlib import Path
        from kernelserve import BatchRequest
        from kernelserve_kernels.engine import Engine
        from tests.system.hip.libraries import gpu

        engine = Engine.open("hip", Path({str(cache_dir)!r}))
        steps = [dict(operation="map", x=np.full(8, n, "f4"), steps="neg") for n in range(100)]
        batch = BatchRequest(steps=steps, outputs=[f"{{n}}.y" for n in range(100)])
        fetched = engine.prepare(batch).finish().fetched
        print(gpu().waits, gpu().cache_flushes, int(sum(fetched.values())[0]))
    """
    assert python(gfx942, "-c", script).split() == ["1", "1", "-4950"]


def test_a_prepared_batch_becomes_a_graph_or_does_without(serve, fault, tmp_path):
    server = serve(unix_socket=tmp_path / "socket")
    with Client(f"unix://{tmp_path}/socket") as client:
        x = np.tile(X, (8, 1))  # which goes both ways through registered memory
        for trouble in ("", "failed_capture"):
            fault.write_text(trouble)
            y = (batch := client.batch()).input(x.shape)
            for _ in range(5):
                y = batch.map(y, "neg")
            step = batch.prepare(y)
            for scale in (1, 2, 3):
                assert np.array_equal(step(x * scale)[0], x * -scale)
        assert metric(server, "shared_bytes") >= 2 * x.nbytes
        fault.write_text("")
    assert server.stop() == 0
    assert server.log.count("will run without a graph") == 1
    assert "stand-in:" not in server.log


def test_each_lane_has_a_hardware_queue_to_itself(on_gpu):
    assert on_gpu("print(*gpu().streams_by_queue.values())") == "1 1 1 1"


def test_lanes_that_must_share_a_hardware_queue_still_keep_their_order(python, gfx942):
    variables = gfx942 | {"KERNELSERVE_TEST_DEVICES": "hip", "GPU_MAX_HW_QUEUES": 1}
    python(variables, *DEVICE_TESTS, "-k", "order")


def test_a_fault_is_fatal_whatever_its_status_and_dumps_no_core(on_gpu):
    """ROCm 7 calls a bad packet `hipErrorInvalidValue`, as it does a harmless mistake."""
    if not (most := resource.getrlimit(resource.RLIMIT_CORE)[1]):
        pytest.skip("core dumps cannot be turned on")
    cores_on = f"import resource; resource.setrlimit(resource.RLIMIT_CORE, ({most}, {most}))"
    script = """
        gpu().allocate = lambda nbytes: gpu().fail(1)
        try:
            device.allocate(8)
        except Exception:
            print(device.fault)
    """
    assert on_gpu(script, before=cores_on) == "hipMalloc failed with hipErrorInvalidValue"


def test_a_radeon_has_all_its_compute_units_and_the_tuning_that_an_earlier_release_saved(
    start_server, stand_in_for, tmp_path
):
    """Release ac47056 wrote the file with `profile --save`, on a stand-in that reported 48."""
    shutil.copytree(HERE / "fixtures/tuning", tmp_path / "tuning")
    radeon = stand_in_for("gfx1100") | {"STAND_IN_COMPUTE_UNITS": 96}
    x = np.random.default_rng(0).random((16, 4096), np.float32)
    with start_server(device="hip", env=radeon, cache_dir=tmp_path).client() as client:
        assert client.device()["compute_units"] == 96
        result = client.run(ReduceRequest(x=x, op="max", axes=1))
    assert result.run.instance == "split_2_blockwise_t64_u2_r1"
    assert np.array_equal(result.outputs["y"], x.max(axis=1))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_compute_units_that_are_counted_singly_are_not_doubled(on_gpu, stand_in_for, target):
    mode = {"GPU_ENABLE_WGP_MODE": int(target == "gfx942"), "STAND_IN_COMPUTE_UNITS": 96}
    variables = stand_in_for(target) | mode
    assert on_gpu("print(device.facts.compute_units)", variables=variables) == "96"


def test_whoever_drops_a_program_does_not_wait_for_its_unloading(python, gfx942, cache_dir):
    script = f"""if True:
        import threading
        from pathlib import Path
        from kernelserve_kernels.jit.cache import KernelCache
        from kernelserve_kernels.devices import lane, open_device

        cache_dir = Path({str(cache_dir)!r})
        device = open_device("hip", cache_dir)
        driver = type(device._driver)
        unload = driver.unload
        driver.unload = lambda *call: (unload(*call), print(threading.current_thread().name))
        binary, _ = KernelCache(cache_dir, device.compiler).binary(lane.GATE)
        device.load(binary)
        device.close()
    """
    assert python(gfx942, "-c", script).split() == ["frees"]


def test_a_gpu_that_is_not_there_is_a_start_up_error(serve):
    with pytest.raises(ServerFailed, match="hip:1: there is no GPU 1: 1 found"):
        serve(device="hip:1")


def test_auto_says_why_it_passed_over_rocm(python, rocm):
    script = "import logging, kernelserve_kernels.devices as d, sys\n"
    script += "logging.basicConfig(level='INFO', stream=sys.stdout); d.open_device('auto')"
    log = python(rocm | {"HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": "-1"}, "-c", script)
    assert "using cpu" in log
    assert "hipErrorNoDevice); cuda: " in log
