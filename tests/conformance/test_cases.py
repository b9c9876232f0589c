"""The cases of `kernelserve check`, on each device."""

import pytest

from kernelserve_cli.check.cases import CASES, select

QUICK_CASES = select(quick=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(passes, case):
    passes(case, in_sample=case in QUICK_CASES)
