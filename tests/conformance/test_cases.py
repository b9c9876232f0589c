"""The cases of `kernelserve check`, on each device."""

import pytest

from kernelserve_cli.check.cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(passes, case):
    passes(case)
