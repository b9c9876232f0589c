"""The kernelserve SDK: layernorm, reductions and their kin, run by a service on its device."""

from kernelserve._client.batch import AsyncBatch, Batch, Placeholder
from kernelserve._client.clients import AsyncClient, Client
from kernelserve._client.remote import AsyncRemoteTensor, RemoteTensor
from kernelserve._client.transfers import Transfer
from kernelserve._enums import IndicesType, NanPropagation, ReduceTensorIndices, ReduceTensorOp
from kernelserve._errors import (
    DeviceError,
    InvalidRequest,
    KernelServeError,
    LimitExceeded,
    NotFound,
    OutOfMemory,
    Unauthorized,
    Unavailable,
)
from kernelserve._instances import LayernormInstance
from kernelserve._printing import format_array
from kernelserve._replies import (
    BatchResult,
    Instance,
    Profile,
    ProfileProgress,
    ProfileResult,
    Result,
    Run,
    Summary,
)
from kernelserve._requests import (
    BatchRequest,
    GroupnormRequest,
    LayernormRequest,
    MapRequest,
    ReduceRequest,
    RmsnormRequest,
    SoftmaxRequest,
)

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "AsyncRemoteTensor",
    "Batch",
    "BatchRequest",
    "BatchResult",
    "Client",
    "DeviceError",
    "GroupnormRequest",
    "IndicesType",
    "Instance",
    "InvalidRequest",
    "KernelServeError",
    "LayernormInstance",
    "LayernormRequest",
    "LimitExceeded",
    "MapRequest",
    "NanPropagation",
    "NotFound",
    "OutOfMemory",
    "Placeholder",
    "Profile",
    "ProfileProgress",
    "ProfileResult",
    "ReduceRequest",
    "ReduceTensorIndices",
    "ReduceTensorOp",
    "RemoteTensor",
    "Result",
    "RmsnormRequest",
    "Run",
    "SoftmaxRequest",
    "Summary",
    "Transfer",
    "Unauthorized",
    "Unavailable",
    "format_array",
]
