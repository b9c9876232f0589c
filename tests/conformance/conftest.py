import os

import pytest

from kernelserve_cli.check.runner import run_case
from kernelserve_cli.check.target import Target


@pytest.fixture(scope="session")
def passes(ks, device):
    """Runs a case on each device, and turns its verdict into the test's."""
    target = Target.of(ks)

    def run(case, *, in_sample=True):
        if device == "sim:32" and not in_sample and "KERNELSERVE_TEST_DEVICES" not in os.environ:
            pytest.skip("sim:64 runs this: KERNELSERVE_TEST_DEVICES=sim:32 runs it at wave 32")
        verdict = run_case(target, case)
        if verdict.failed:
            pytest.fail("\n".join(verdict.findings.faults), pytrace=False)
        if verdict.skipped:
            pytest.skip(verdict.skipped)

    return run
