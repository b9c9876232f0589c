import os

import pytest

from kernelserve_cli.check.cases import select
from kernelserve_cli.check.runner import run_case
from kernelserve_cli.check.target import Target


def named(patterns):
    return sorted(case.name for case in select(patterns.split()))


# Unless it is named, a device leaves these out. Its other cases run the same kernel files.
LEFT_OUT = {
    "cpu": named("""
        batchnorm/large- batchnorm/frozen-channels-first batchnorm*/whole-vectors batchnorm/views
        batchnorm/without-weights batchnorm/fused-post layernorm_backward/pinned
        _backward/many-*rows _backward/large- _backward/*-float16 _backward/outer-axes
        _backward/broadcast-gamma _backward/wider-accumulator
    """),
    "sim:64": named("""
        batchnorm*/no-spatial-axes batchnorm*/odd-channels-last batchnorm/many-channels
        batchnorm/integers- batchnorm/no-overflow-
        batchnorm/one-value- batchnorm/frozen-channels-last
        softmax_backward/pinned _backward/*split-rows _backward/*columns _backward/around-
        _backward/int _backward/float8 _backward/mixed-types _backward/expressions
        _backward/views _backward/permuted _backward/no-spatial-axes _backward/alternate-axes
    """)
    + named("instances/")[::2],
}


@pytest.fixture(scope="session")
def passes(ks, device):
    """Runs a case on each device, and turns its verdict into the test's."""
    target = Target.of(ks)

    def run(case, *, in_sample=True):
        if not in_sample and "KERNELSERVE_TEST_DEVICES" not in os.environ:
            if device == "sim:32":
                pytest.skip("sim:64 runs this: KERNELSERVE_TEST_DEVICES=sim:32 runs it at wave 32")
            if case.name in LEFT_OUT.get(device, ()):
                pytest.skip(f"its compiles take long: KERNELSERVE_TEST_DEVICES={device} runs it")
        verdict = run_case(target, case)
        if verdict.failed:
            pytest.fail("\n".join(verdict.findings.faults), pytrace=False)
        assert not verdict.refusal
        if verdict.skipped:
            pytest.skip(verdict.skipped)

    return run
