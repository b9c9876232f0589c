"""The kernelserve SDK: layernorm, reductions and their kin, run by a service on its device."""

from kernelserve._client.batch import AsyncBatch, Batch, Placeholder
from kernelserve._client.clients import AsyncClient, Client
from kernelserve._client.expression import Expression, lazy
from kernelserve._client.remote import AsyncRemoteTensor, RemoteTensor
from kernelserve._client.transfers import Transfer
from kernelserve_api.enums import IndicesType, NanPropagation, ReduceTensorIndices, ReduceTensorOp
from kernelserve_api.errors import (
    DeviceError,
    InvalidRequest,
    KernelServeError,
    LimitExceeded,
    NotFound,
    OutOfMemory,
    Unauthorized,
    Unavailable,
)
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.printing import format_array
from kernelserve_api.replies import (
    BatchResult,
    Compilation,
    Evaluation,
    Explanation,
    Instance,
    Profile,
    ProfileProgress,
    ProfileResult,
    Result,
    Run,
    Summary,
    Verdict,
)
from kernelserve_api.requests import BatchRequest
from kernelserve_api.requests.distributions import HistogramRequest, QuantileRequest
from kernelserve_api.requests.operations import (
    GroupnormRequest,
    LayernormRequest,
    MapRequest,
    ReduceRequest,
    RmsnormRequest,
    SoftmaxRequest,
)
from kernelserve_api.requests.program_parts import Launch, Out, Random
from kernelserve_api.requests.programs import EvaluateRequest, LaunchRequest, Program
from kernelserve_api.requests.quantization import QuantizeRequest
from kernelserve_api.requests.statistics import CompareRequest, DescribeRequest, LogsumexpRequest
from kernelserve_api.requests.training import (
    BatchnormBackwardRequest,
    BatchnormRequest,
    GroupnormBackwardRequest,
    LayernormBackwardRequest,
    RmsnormBackwardRequest,
    SoftmaxBackwardRequest,
)
from kernelserve_api.results import Comparison, Description

__all__ = [
    "AsyncBatch",
    "AsyncClient",
    "AsyncRemoteTensor",
    "Batch",
    "BatchRequest",
    "BatchResult",
    "BatchnormBackwardRequest",
    "BatchnormRequest",
    "Client",
    "CompareRequest",
    "Comparison",
    "Compilation",
    "DescribeRequest",
    "Description",
    "DeviceError",
    "EvaluateRequest",
    "Evaluation",
    "Explanation",
    "Expression",
    "GroupnormBackwardRequest",
    "GroupnormRequest",
    "HistogramRequest",
    "IndicesType",
    "Instance",
    "InvalidRequest",
    "KernelServeError",
    "Launch",
    "LaunchRequest",
    "LayernormBackwardRequest",
    "LayernormInstance",
    "LayernormRequest",
    "LimitExceeded",
    "LogsumexpRequest",
    "MapRequest",
    "NanPropagation",
    "NotFound",
    "Out",
    "OutOfMemory",
    "Placeholder",
    "Profile",
    "ProfileProgress",
    "ProfileResult",
    "Program",
    "QuantileRequest",
    "QuantizeRequest",
    "Random",
    "ReduceRequest",
    "ReduceTensorIndices",
    "ReduceTensorOp",
    "RemoteTensor",
    "Result",
    "RmsnormBackwardRequest",
    "RmsnormRequest",
    "Run",
    "SoftmaxBackwardRequest",
    "SoftmaxRequest",
    "Summary",
    "Transfer",
    "Unauthorized",
    "Unavailable",
    "Verdict",
    "format_array",
    "lazy",
]
