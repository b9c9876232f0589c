"""Tensors that arrive in parts. Each part goes straight to its place on the device."""

from math import prod

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.operands import Array
from kernelserve_api.replies import UploadId
from kernelserve_api.requests.uploads import UploadRequest
from kernelserve_kernels.devices.base import Bytes, Span, Submission
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.engine.slices import UPLOAD_BYTES
from kernelserve_service.node import Node
from kernelserve_service.node.job import Job
from kernelserve_service.node.residents import Upload
from kernelserve_service.node.worker import Load

_HEADER_BYTES = 256  # of a part, in safetensors or .npy
_PARTS_IN_FLIGHT = 4


async def begin(node: Node, job: Job, request: UploadRequest) -> UploadId:
    """The whole tensor counts against the quota from now, so no later part can lack room."""
    settings, scheduler, dtype, shape = node.settings, node.scheduler, request.dtype, request.shape
    nbytes = prod(shape) * dtype.itemsize
    with node.store.reserve([nbytes]):
        async with scheduler.memory.taking(job, nbytes):
            memory = await scheduler.on_thread(job, node.engine.device.allocate, nbytes)
            upload = Upload(DeviceTensor(memory, dtype, shape), settings.body_timeout_s)
            job.kept_ids.append(tensor_id := node.store.add(upload.tensor, upload))
    room = min(settings.max_body_bytes, settings.max_inflight_bytes // _PARTS_IN_FLIGHT)
    part_size = max((room - _HEADER_BYTES) // dtype.itemsize, 1)
    return UploadId(id=tensor_id, dtype=dtype, shape=shape, part_size=part_size)


async def write(node: Node, job: Job, upload: Upload, offset: int, x: Array) -> None:
    """What is filled is never written again, so a late copy of a part changes nothing."""
    tensor = upload.tensor
    if (dtype := DType.of(x.dtype)) is not tensor.dtype:
        raise InvalidRequest(f"x is {dtype}, but the upload is {tensor.dtype}", field="x")
    if offset + x.size > (size := prod(tensor.shape)):
        message = f"x: {x.size:,} elements from {offset:,} on pass the upload's {size:,}"
        raise InvalidRequest(message, field="x")
    start, data = offset * dtype.itemsize, x.reshape(-1).view(np.uint8)
    async with upload.writing:
        if start > upload.filled_bytes:
            next_offset = upload.filled_bytes // dtype.itemsize
            message = f"offset is {offset:,}, but the next part starts at {next_offset:,}"
            raise InvalidRequest(message, field="offset")
        while len(piece := data[upload.filled_bytes - start :][:UPLOAD_BYTES]):
            place = Span(tensor.memory.address + upload.filled_bytes, len(piece), tensor.memory)
            await _copy(node, job, place, piece)
            upload.filled_bytes += len(piece)


async def _copy(node: Node, job: Job, place: Span, data: Bytes) -> None:
    def copy() -> None:
        node.engine.device.submit(Submission([(place, data)])).wait()

    await node.scheduler.turn(job, copy, Load(len(data)), "transfer")
