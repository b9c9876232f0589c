import pytest

from kernelserve_cli.check.runner import run_case
from kernelserve_cli.check.target import Target


@pytest.fixture(scope="session")
def passes(ks):
    """Runs a case on each device, and turns its verdict into the test's."""
    target = Target.of(ks)

    def run(case):
        verdict = run_case(target, case)
        if verdict.failed:
            pytest.fail("\n".join(verdict.findings.faults), pytrace=False)
        if verdict.skipped:
            pytest.skip(verdict.skipped)

    return run
