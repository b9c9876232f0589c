"""What an operation works with: its inputs, and a plan to add its outputs to."""

from collections.abc import Mapping, Sequence

from kernelserve_api.dtypes import DType
from kernelserve_api.formulas import evaluate
from kernelserve_api.operands import Computed, Operand
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.formulas import Expression, Formula
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gathers import gather, strided
from kernelserve_kernels.planners.registry import solve


def tensor_names(field: str, operand: Operand) -> list[str]:
    """What a plan calls the buffers of a request's field: one for each tensor of an expression."""
    if not isinstance(operand.source, Computed):
        return [field]
    return [f"{field}[{position}]" for position in range(len(operand.tensors))]


class Workspace:
    def __init__(
        self,
        facts: Facts,
        views: Mapping[str, View],
        operands: Mapping[str, Operand] = {},
        arithmetic: Arithmetic = Arithmetic(),
    ) -> None:
        """`views` are named by `tensor_names`. Of the `operands`, only expressions matter."""
        self.plan, self.arithmetic = Plan(facts), arithmetic
        self.views = dict(views)
        """Every tensor that is read. Those of an expression are broadcast to its shape."""
        self.inputs: dict[str, View | Expression] = dict(views)
        """By field. An optional tensor that was not given is absent."""
        self._written: dict[str, View] = {}
        for field, operand in operands.items():
            if isinstance(operand.source, Computed):
                names = tensor_names(field, operand)
                tensors = [arithmetic.read(self.inputs.pop(name)) for name in names]
                x = evaluate(operand.source.formula, tensors, arithmetic.apply, field)
                self.inputs[field] = x
                self.views |= {name: views[name].broadcast(x.shape) for name in names}

    def view(self, field: str) -> View:
        """An input's values. An expression is written out first, with its floats unrounded."""
        x = self.inputs[field]
        if isinstance(x, Expression) and field not in self._written:
            distinct = self.write(x.without_repeats(), x.held)
            self._written[field] = View.of(distinct).broadcast(x.shape)
        return x if isinstance(x, View) else self._written[field]

    def write(self, x: View | Expression, dtype: DType) -> Descriptor:
        """A new, contiguous tensor with these values."""
        tensor = self.plan.allocate("computed", dtype, x.shape)
        if tensor.size:
            solve(self.plan, Map(x, tensor))
        return tensor

    def operands(
        self, x: View | Expression, *more: Expression
    ) -> tuple[Descriptor, Formula, tuple[Descriptor, ...]]:
        """The `x`, `pre` and `others` of a `Reduction`. With `more`, `pre` has several results."""
        if isinstance(x, View) and not more:
            return self.strided(x), Formula(), ()
        formula, sources = Formula.of(self.arithmetic.read(x), *more)
        first, *others = (self.strided(view) for view in sources if isinstance(view, View))
        return first, formula, tuple(others)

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
