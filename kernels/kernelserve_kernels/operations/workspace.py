"""What an operation works with: its inputs, and a plan to add its outputs to."""

from collections.abc import Mapping, Sequence

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.transforms import bits_of
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gathers import gather, strided
from kernelserve_kernels.planners.registry import solve


class Workspace:
    def __init__(self, facts: Facts, inputs: Mapping[str, View]) -> None:
        self.inputs = inputs
        """By field. An optional tensor that was not given is absent."""
        self.plan = Plan(facts)

    def view(self, field: str) -> View:
        """An input's values. An expression is written out first, with its floats unrounded."""
        return self.inputs[field]

    def strided(self, view: View) -> Descriptor:
        """The view as a kernel can read it. It is copied first only where that is needed."""
        return strided(self.plan, view)

    def contiguous(self, view: View) -> Descriptor:
        tensor = view.descriptor()
        return tensor if tensor is not None and tensor.is_contiguous else gather(self.plan, view)

    def output(self, name: str, dtype: DType, shape: Sequence[int]) -> Descriptor:
        """Declare an output. Replies list the outputs in this order."""
        tensor = self.plan.outputs[name] = self.plan.allocate(name, dtype, shape)
        return tensor

    def fill(self, tensor: Descriptor, value: float) -> None:
        if tensor.size:
            nothing = View.of(Descriptor.contiguous(tensor.buffer, tensor.dtype, (0,)))
            bits = bits_of(np.array(value, tensor.dtype.numpy))
            solve(self.plan, Map(nothing.pad([(0, tensor.size)], bits), tensor))
