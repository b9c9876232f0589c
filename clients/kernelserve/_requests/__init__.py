"""The request models, which the SDK and the service share."""

from kernelserve._requests.base import PutRequest, Request
from kernelserve._requests.batch import BatchRequest, Step
from kernelserve._requests.operations import (
    OPERATIONS,
    GroupnormRequest,
    LayernormRequest,
    MapRequest,
    NormRequest,
    OperationRequest,
    ReduceRequest,
    RmsnormRequest,
    SoftmaxRequest,
    operation_named,
)
from kernelserve._requests.profile import ProfileRequest

__all__ = [
    "OPERATIONS",
    "BatchRequest",
    "GroupnormRequest",
    "LayernormRequest",
    "MapRequest",
    "NormRequest",
    "OperationRequest",
    "ProfileRequest",
    "PutRequest",
    "ReduceRequest",
    "Request",
    "RmsnormRequest",
    "SoftmaxRequest",
    "Step",
    "operation_named",
]
