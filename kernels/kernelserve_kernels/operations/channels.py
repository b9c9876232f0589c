"""Tensors that have an element for each channel, and the groups that channels form."""

from dataclasses import replace

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.views import resolve_axis
from kernelserve_kernels.ir.descriptor import Descriptor, numbered
from kernelserve_kernels.operations.workspace import Workspace


class Channels:
    def __init__(self, work: Workspace, channel_axis: int, groups: int = 1) -> None:
        self._work, self._groups = work, groups
        self._shape = shape = work.inputs["x"].shape
        self.axis = resolve_axis(channel_axis, len(shape), "channel_axis")
        self.count = shape[self.axis]
        if self.count % groups:
            raise InvalidRequest(
                f"groups is {brief(groups)}, which does not divide the {self.count} channels "
                f"on axis {self.axis} of x, whose shape is {list(shape)}",
                field="groups",
            )

    @property
    def group_axes(self) -> tuple[int, ...]:
        """Those of a `grouped` tensor that a group spans: all but the samples' and the groups'."""
        return tuple(other for other in range(1, len(self._shape) + 1) if other != self.axis)

    def grouped(self, tensor: Descriptor) -> Descriptor:
        """The channel axis becomes two: the groups, and then their members."""
        shape, strides, axis = tensor.shape, tensor.strides, self.axis
        members = self.count // self._groups
        return replace(
            tensor,
            shape=(*shape[:axis], self._groups, members, *shape[axis + 1 :]),
            strides=(*strides[:axis], members * strides[axis], *strides[axis:]),
        )

    def read(self, field: str) -> Descriptor | None:
        """A contiguous input, broadcast to the shape of x."""
        if (given := self._work.inputs.get(field)) is None:
            return None
        if given.shape != (self.count,):
            raise InvalidRequest(
                f"{field} has shape {list(given.shape)}, but must have shape [{self.count}]: one "
                f"element for each channel on axis {self.axis} of x, whose shape is "
                f"{list(self._shape)}",
                field=field,
            )
        return self.spread(self._work.contiguous(self._work.view(field)))

    def spread(self, tensor: Descriptor) -> Descriptor:
        return numbered(replace(tensor, shape=self._shape), [self.axis])
