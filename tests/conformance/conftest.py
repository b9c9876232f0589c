import os

import pytest

from kernelserve_cli.check.cases import CASES
from kernelserve_cli.check.runner import run_case
from kernelserve_cli.check.target import Target

# Every second one. The rest pin the same kernel files, with other tiles.
LEFT_OUT = sorted(case.name for case in CASES if case.name.startswith("instances/"))[::2]


@pytest.fixture(scope="session")
def passes(ks, device):
    """Runs a case on each device, and turns its verdict into the test's."""
    target = Target.of(ks)

    def run(case, *, in_sample=True):
        if not in_sample and "KERNELSERVE_TEST_DEVICES" not in os.environ:
            if device == "sim:32":
                pytest.skip("sim:64 runs this: KERNELSERVE_TEST_DEVICES=sim:32 runs it at wave 32")
            if device == "sim:64" and case.name in LEFT_OUT:
                pytest.skip("it compiles many instances: KERNELSERVE_TEST_DEVICES=sim:64 runs it")
        verdict = run_case(target, case)
        if verdict.failed:
            pytest.fail("\n".join(verdict.findings.faults), pytrace=False)
        if verdict.skipped:
            pytest.skip(verdict.skipped)

    return run
