"""The request models, which the SDK and the service share."""

from kernelserve_api.requests.base import PutRequest, Request
from kernelserve_api.requests.batch import BatchRequest, BatchStep
from kernelserve_api.requests.operations import (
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
from kernelserve_api.requests.profile import ProfileRequest

__all__ = [
    "OPERATIONS",
    "BatchRequest",
    "BatchStep",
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
    "operation_named",
]
