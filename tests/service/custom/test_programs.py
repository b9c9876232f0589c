"""Programs over the SDK and REST: their arguments, tensors, errors and limits."""

import asyncio
import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

from kernelserve import (
    AsyncClient,
    EvaluateRequest,
    InvalidRequest,
    Launch,
    LaunchRequest,
    LimitExceeded,
    Out,
    Program,
    Random,
    RemoteTensor,
    Unauthorized,
    lazy,
)
from kernelserve_cli.cache import clear
from tests.servers import Server, needs_landlock
from tests.service.support import SAFETENSORS, Wire, assert_error, data, post, whole
from tests.service.test_malformed import assert_answered, variations

pytestmark = needs_landlock

SOURCE = """
#include <hip/hip_fp16.h>
__global__ void scale(const float* x, float* y, int n, float by) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < n) y[at] += by * x[at];
  if (at == 0 && by < 0) printf("by %g\\x1b[2J\\n", by);
  if (by == 13) y[n] = 0;
  while (by == 99) *(volatile float*)y = 0;
  while (by == 98) printf("more\\n");
}
__global__ void numbers(double* y, signed char a, unsigned long b, __half c, bool d, const int* e) {
  y[0] = a, y[1] = b, y[2] = __half2float(c), y[3] = d, y[4] = e == nullptr;
}
__global__ void nothing() {}
enum class Small : short {};
__global__ void rows(int y[][2], Small a, int b) { y[0][0] = int(a), y[0][1] = b; }
__global__ void square(const signed char* x, int* y) { y[threadIdx.x] = x[threadIdx.x] * *x; }
"""
X = np.arange(5, dtype=np.float32)


def scaling(by=2, x=X, y=None, **launch):
    usual = {"grid": 1, "block": 64, "args": ["x", "y", 5, by]}
    launches = [Launch("scale", **usual | launch)]
    outputs = {"y": Out((5,), fill=0) if y is None else y}
    return Program(source=SOURCE, inputs={"x": x}, outputs=outputs, launches=launches)


def drawn(ks, random, seed=0):
    """A random input, by way of an output that starts as its copy."""
    outputs = {"x": {"ref": "x"}}
    launches = [Launch("nothing", 1, 1)]
    program = Program(source=SOURCE, inputs={"x": random}, outputs=outputs, launches=launches)
    return ks.launch(program, seed=seed)


def test_inputs_and_fills_may_be_any_tensor(cpu_ks):
    resident = cpu_ks.put(X)
    program = scaling(x=lazy(resident[::-1]) + 1, y=Out((5,), fill=resident[1:2]))
    kept = cpu_ks.launch(program, keep=True)
    assert isinstance(kept, RemoteTensor)
    np.testing.assert_array_equal(kept, 1 + 2 * (X[::-1] + 1))


def test_launches_run_in_order_and_outputs_come_in_theirs(cpu_ks):
    launches = [Launch("scale", 1, 8, [a, b, 5, 3]) for a, b in (("x", "t"), ("t", "y"))]
    outputs = {"y": X, "t": Out((5,), fill=0), "unused": Out((2, 0), "int8")}
    program = Program(source=SOURCE, inputs={"x": X}, outputs=outputs, launches=launches)
    y, t, unused = cpu_ks.launch(program)
    assert (y.tolist(), t.tolist(), unused.shape) == (list(10 * X), list(3 * X), (2, 0))


def numbers(*arguments):
    launches = [Launch("numbers", 1, 1, ["y", *arguments])]
    return Program(source=SOURCE, outputs={"y": Out((5,), "float64")}, launches=launches)


def test_numbers_take_their_parameters_types(cpu_ks):
    y = cpu_ks.launch(numbers(-128, 2**63, 0.1, True, 0))
    assert y.tolist() == [-128, 2**63, np.float16(0.1), 1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((1, 1, 1, 1), "it takes 6 arguments, and args has 5"),
        ((128, 1, 1, 1, 0), r"args\[1\] is for signed char: 128"),
        ((1.5, 1, 1, 1, 0), r"args\[1\] is for signed char: 1.5"),
        ((1, -1, 1, 1, 0), r"args\[2\] is for unsigned long: -1"),
        ((1, 1, 1e6, 1, 0), r"args\[3\] is for __half: 1000000"),
        (("y", 1, 1, 1, 0), "expected a number, got the tensor 'y'"),
        ((1, 1, 1, 1, 4096), "expected a tensor's name, or 0 for null, got 4096"),
    ],
)
def test_a_bad_argument_is_refused_with_the_signature(cpu_ks, arguments, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        cpu_ks.launch(numbers(*arguments))
    signature = "numbers(double*, signed char, unsigned long, __half, bool, const int*): "
    assert refusal.value.message.startswith(signature)
    assert (refusal.value.code, refusal.value.status) == ("kernel_launch_error", 422)


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [
        (scaling(block=[32, 33]), "launch_error", "1056 threads"),
        (scaling(grid="5 // 64"), "launch_error", r"grid is \[0\]"),
        (scaling(grid="5 / 64"), "launch_error", "not integer arithmetic"),
        (scaling(grid="__import__('os')"), "launch_error", "not integer arithmetic"),
        (scaling(block="BLOCK"), "launch_error", "BLOCK is not defined"),
        (scaling(shared_bytes=65537), "launch_error", "65536 bytes of dynamic shared memory"),
        (
            scaling().model_copy(update={"launches": [Launch("scael", 1, 1)]}),
            "launch_error",
            "scael",
        ),
        (
            scaling().model_copy(update={"source": "\n\nint x = ;"}),
            "compile_error",
            r"kernel\.hip:3",
        ),
        (scaling(13), "fault", "line 7: out-of-bounds write .* tensor `y`"),
        (scaling(99), "timeout", r"0\.3 s \(timeout_s\)"),
    ],
)
def test_a_launch_that_fails_says_why(cpu_ks, program, code, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        cpu_ks.launch(program, timeout_s=0.3 if code == "timeout" else None)
    assert (refusal.value.code, refusal.value.status) == (f"kernel_{code}", 422)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("__global__ void scale() {", "ends too soon|kernel.hip:1"),
        ("namespace open { __global__ void scale() {}", "ends too soon"),
        ("__global__ void scale() {} struct Last {}", "ends too soon|kernel.hip:1"),
        ("typedef float four __attribute__((ext_vector_type(4)));", "use_float4"),
    ],
)
def test_a_source_that_could_be_misread_is_a_compile_error(cpu_ks, source, cause):
    report = cpu_ks.evaluate(scaling(), {"y": 1}, source=source)
    assert (report.status, bool(re.search(cause, report.message))) == ("compile_error", True)


def test_arrays_enums_and_defines_can_be_passed(cpu_ks):
    launches = [Launch("rows", 1, 1, ["y", -3, "N"])]
    outputs = {"y": Out((2,), "int32")}
    program = Program(source=SOURCE, defines={"N": 7}, outputs=outputs, launches=launches)
    assert cpu_ks.launch(program).tolist() == [-3, 7]


def test_narrow_integers_do_not_wrap_in_what_is_expected(cpu_ks):
    x, launches = np.array([100, -90], np.int8), [Launch("square", 1, 2, ["x", "y"])]
    outputs = {"y": Out((2,), "int32")}
    program = Program(source=SOURCE, inputs={"x": x}, outputs=outputs, launches=launches)
    assert cpu_ks.evaluate(program, {"y": lazy(x) * x[:1]}).status == "passed"


def test_a_missing_fill_is_named(cpu_ks):
    (result,) = cpu_ks.evaluate(scaling(y=Out((5,))), {"y": 2 * X}).results
    assert "is a fill missing?" in result.message
    assert result.max_abs_error == np.inf


@pytest.mark.parametrize(("dtype", "high"), [("uint8", 300), ("float16", 1e6), ("float32", 3e38)])
def test_a_range_must_fit_its_type(dtype, high):
    with pytest.raises(InvalidRequest, match=f"{dtype} does not reach"):
        Random((1,), dtype, high=high)


def test_what_a_kernel_prints_is_shown_as_text(cpu_ks, capsys):
    cpu_ks.launch(scaling(-1))
    assert capsys.readouterr().out == "by -1\\x1b[2J\n"
    assert cpu_ks.evaluate(scaling(-1), {"y": -X}).results[0].printed == "by -1\x1b[2J\n"


def test_random_inputs_have_their_distributions_and_follow_the_seed(cpu_ks):
    normal = drawn(cpu_ks, Random((200, 500), "float64"))
    assert abs(normal.mean()) < 0.02
    assert abs(normal.std() - 1) < 0.02
    assert abs((abs(normal) > 2).mean() - 0.0455) < 0.004
    assert np.array_equal(normal, drawn(cpu_ks, Random((200, 500), "float64")))
    other = drawn(cpu_ks, Random((200, 500), "float64"), seed=1)
    assert abs(np.corrcoef(normal.ravel(), other.ravel())[0, 1]) < 0.02
    assert set(drawn(cpu_ks, Random((999,), "int8", low=-3, high=2))) == {-3, -2, -1, 0, 1}
    uniform = drawn(cpu_ks, Random((9999,), ml_dtypes.bfloat16, low=2, high=3)).astype(float)
    assert (uniform.min(), uniform.max(), round(uniform.mean(), 1)) == (2, 3, 2.5)


def test_expected_is_computed_in_float64(cpu_ks):
    """In float32, adding and taking away 1e9 would leave nothing."""
    twice = (lazy(X) * 2 + 1e9) - 1e9
    assert cpu_ks.evaluate(scaling(), {"y": twice}).status == "passed"


def test_tolerances_can_be_given_and_scratch_is_not_checked(cpu_ks):
    program = scaling(2.01)
    program = program.model_copy(update={"outputs": program.outputs | {"scratch": Out((3,))}})
    assert cpu_ks.evaluate(program, {"y": 2 * X}).message.startswith("y[1] is 2.00999999, and")
    assert cpu_ks.evaluate(program, {"y": 2 * X}, rtol=0, atol=0.05).status == "passed"


def test_an_operation_s_other_output_can_be_expected(cpu_ks):
    rows = np.stack([X - 1, X + 1], axis=1)
    mean = {"operation": "layernorm", "x": rows, "stats": True, "output": "mean"}
    assert cpu_ks.evaluate(scaling(1), {"y": mean}).status == "passed"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "give either expected or reference"),
        ({"expected": {"z": 1}}, "'z' is not one of"),
        ({"expected": {"y": {"ref": "y"}}}, "'y' is not one of"),
        (
            {"expected": {"y": np.ones(4)}},
            r"expected.y: its shape is \[4\], and the output's \[5\]",
        ),
        ({"expected": {"y": {"operation": "softmax", "x": X, "axes": 3}}}, "expected.y: axes"),
        ({"expected": {"y": 1}, "stress": True}, "stress needs a Random input"),
        ({"expected": {"y": 1}, "defines": {"A": "1;int"}}, "or a C.. identifier"),
        ({"expected": {"y": 1}, "inputs": {"x": X, "y": X}}, "both an input and an output"),
        ({"expected": {"y": 1}, "outputs": {"y": Out((5,), fill=X[:2])}}, "outputs.y.fill: "),
        ({"reference": {"source": "?", "launches": scaling().launches}}, "reference: .*error"),
        (
            {"reference": {"source": SOURCE, "launches": scaling(13).launches}},
            "reference: .*bounds",
        ),
    ],
)
def test_a_bad_evaluation_is_refused_and_gets_no_verdict(cpu_ks, fields, cause):
    with pytest.raises(InvalidRequest, match=f"(?s){cause}"):
        cpu_ks.evaluate(scaling(), **fields)


def test_the_async_client_has_the_same_calls(cpu_url):
    async def main():
        async with AsyncClient(cpu_url) as ks:
            calls = (ks.launch(scaling()), ks.evaluate(scaling(), {"y": 2 * X}))
            return await asyncio.gather(*calls, ks.compile(SOURCE), ks.explain("softmax", (4, 64)))

    y, report, compiled, explained = asyncio.run(main())
    assert (y.tolist(), report.status) == (list(2 * X), "passed")
    assert {kernel.name for kernel in compiled.kernels} == {
        "scale",
        "numbers",
        "nothing",
        "rows",
        "square",
    }
    assert "Args" in explained.kernels[0].source


def test_a_body_s_tensors_are_inputs_or_what_is_expected(cpu_url):
    fields = scaling().model_dump(mode="json", exclude={"inputs"})
    assert data(post(f"{cpu_url}/v1/launch", json=scaling().model_dump(mode="json"))) == [*2 * X]
    request = json.dumps(fields | {"expected": {"y": {"ref": "y"}}})
    body = save({"x": X, "y": 2 * X}, {"request": request})
    reply = post(f"{cpu_url}/v1/evaluate", content=body, headers={"content-type": SAFETENSORS})
    assert reply.json()["status"] == "passed"


def test_a_malformed_program_is_never_a_500(server):
    """Its source does not compile, and each other field is checked before that."""
    program = {"source": "\0", "inputs": {"x": {"random": "uniform", "shape": [2], "low": 0}}}
    program |= {"outputs": {"y": {"shape": [2], "fill": 0}}, "defines": {"A": 1}}
    program |= {"launches": [{"kernel": "f", "grid": ["A"], "block": 1, "args": ["y", 1]}]}
    reference = {"source": "", "launches": [{"kernel": "f"}], "outputs": ["y"]}
    expected = {"y": {"operation": "softmax", "x": {"ref": "x"}, "output": "y"}}
    judging = {"expected": expected, "reference": reference, "tune": {"A": [1]}, "trials": 1}
    with Wire(server) as wire:
        for body in variations(program | judging):
            wire.send(whole("/v1/evaluate", body))
            assert_answered(wire.reply(), body)


def test_without_the_flag_only_explain_is_served(start_server):
    server = start_server()
    for model in (LaunchRequest, EvaluateRequest):
        assert_error(post(server.url + model.path, json=model.example), 403, "kernels_disabled")
    with server.client() as ks, pytest.raises(Unauthorized, match="--allow-kernels"):
        ks.compile(SOURCE)


@pytest.fixture(scope="module")
def limited(cache_dir):
    limits = {"max_source_bytes": 2000, "max_log_bytes": 500, "max_launch_s": 0.3}
    limits |= {"max_variants": 3, "max_program_bytes": "1MiB", "max_binary_bytes": "1MiB"}
    limits |= {"max_compile_bytes": "300MiB"}
    with Server(device="cpu", cache_dir=cache_dir, allow_kernels=True, **limits) as server:
        yield server.client()


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"source": " " * 2001}, "source-bytes"),
        ({"timeout_s": 1}, "launch-s"),
        ({"tune": {f"N{at}": range(100) for at in range(100)}}, "variants"),
        ({"inputs": {"x": Random((2**40,))}}, "program-bytes"),
    ],
)
def test_a_request_past_a_limit_is_refused(limited, fields, flag):
    with pytest.raises(LimitExceeded, match=f"--max-{flag}"):
        limited.evaluate(scaling(), {"y": 1}, **fields)


DOUBLING = "".join(f"#define M{at + 1} M{at} M{at}\n" for at in range(40))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("__device__ int a[300000] = {1}; __global__ void f(int* y) { a[*y]++; }", "binary-bytes"),
        (f"#define F(x) x\n#define M0 0,\n{DOUBLING}int a[] = {{F(M40)}};", "compile-bytes"),
    ],
    ids=["binary", "memory"],
)
def test_a_compile_past_a_limit_fails(limited, source, cause):
    with pytest.raises(InvalidRequest, match=f"--max-{cause}"):
        limited.compile(source)


def test_a_kernel_s_own_variables_count_as_its_tensors_do(limited):
    source = "__device__ char a[2 << 20]; __global__ void f(char* y) { *y = a[*y]++; }"
    launches = [Launch("f", 1, 1, ["y"])]
    with pytest.raises(InvalidRequest, match=r"variables and stacks .* \(--max-program-bytes\)"):
        limited.launch(Program(source=source, outputs={"y": [0]}, launches=launches))


def test_a_compile_has_a_time_limit(start_server):
    server = start_server(allow_kernels=True, max_compile_s=0.01)
    with pytest.raises(InvalidRequest, match=r"did not finish in 0.01 s \(--max-compile-s\)"):
        server.client().compile("// never compiled, so never cached")


def test_logs_are_cut_short_and_the_default_timeout_is_lowered(limited):
    with pytest.raises(InvalidRequest) as refusal:
        limited.compile("#error long\n" * 100)
    assert 400 < len(refusal.value.message) <= 500
    (result,) = limited.evaluate(scaling(98, block=1), {"y": 1}).results
    assert result.status == "timeout"
    assert result.printed == "more\n" * 100 + "\n[cut short: --max-log-bytes]\n"


def test_a_time_limit_leaves_variants_untried(cpu_ks):
    report = cpu_ks.evaluate(scaling(), {"y": 2 * X}, tune={"UNUSED": [1, 2]}, time_limit_s=1e-9)
    assert (report.status, report.complete, len(report.results)) == ("passed", False, 1)


def test_callers_binaries_push_out_only_each_other(start_server, tmp_path):
    server = start_server(allow_kernels=True, cache_dir=tmp_path, max_custom_cache_bytes="1MiB")
    with server.client() as ks:
        built_in = ks.cache()["disk"]["entries"]
        for first in (1, 2):
            ks.compile(
                f"__device__ char a[600000] = {{{first}}}; __global__ void f() {{ a[1]++; }}"
            )
        assert ks.cache()["disk"]["entries"] == built_in > 0
    assert len(list(tmp_path.glob("custom/*/*.bin"))) == 1
    clear(tmp_path)
    assert not list(tmp_path.rglob("*.bin"))
