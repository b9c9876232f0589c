"""The SDK's stubs say what its code does. tests/service/sdk/test_typing.py uses them."""

import re
import runpy
from pathlib import Path

import pytest

import kernelserve
from kernelserve import SoftmaxRequest

stubs = runpy.run_path(Path(__file__).parents[2] / "scripts/write_stubs.py")["stubs"]


def test_they_are_up_to_date():
    for path, text in stubs().items():
        assert path.read_text() == text, "run python scripts/write_stubs.py"


def test_each_class_that_they_offer_can_be_imported():
    stub = Path(kernelserve.__file__).with_suffix(".pyi").read_text()
    assert {"Client"} < set(re.findall(r"^class ([A-Z]\w*)", stub, re.M)) < set(kernelserve.__all__)


def test_a_new_option_that_adds_an_output_is_not_passed_over(monkeypatch):
    names = property(lambda request: ("y", "sum") if request.log else ("y",))
    monkeypatch.setattr(SoftmaxRequest, "output_names", names)
    with pytest.raises(AssertionError, match=r"'log'.* to FLAGS"):
        stubs()
