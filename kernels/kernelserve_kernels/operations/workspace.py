"""What an operation works with: its inputs, and a plan to add its outputs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners import gathers as views
from kernelserve_kernels.planners.base import Planner
from kernelserve_kernels.planners.elementwise import Map

Problem: TypeAlias = Normalization | Reduction | Map


@dataclass(slots=True)
class Workspace:
    planner: Planner
    inputs: dict[str, View]
    """By field. An optional tensor that was not given is absent."""
    plan: Plan = field(default_factory=Plan)
    outputs: dict[str, Descriptor] = field(default_factory=dict)

    def strided(self, view: View) -> Descriptor:
        return views.strided(self.planner, self.plan, view)

    def contiguous(self, view: View) -> Descriptor:
        tensor = view.descriptor()
        if tensor is not None and tensor.is_contiguous:
            return tensor
        return views.gather(self.planner, self.plan, view)

    def output(self, name: str, dtype: DType, shape: Sequence[int]) -> Descriptor:
        self.outputs[name] = self.plan.allocate(name, dtype, shape)
        return self.outputs[name]

    def fill(self, tensor: Descriptor, value: float) -> None:
        if tensor.size:
            nothing = View.of(Descriptor.contiguous(tensor.buffer, tensor.dtype, (0,)))
            bits = views.bits_of(np.array(value, tensor.dtype.numpy))
            self.planner.map(self.plan, Map(nothing.pad([(0, tensor.size)], bits), tensor))
