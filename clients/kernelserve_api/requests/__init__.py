"""The request models, which the SDK and the service share."""

from kernelserve_api.requests.base import PutRequest, Request
from kernelserve_api.requests.batch import BatchRequest, BatchStep
from kernelserve_api.requests.operations import OperationRequest
from kernelserve_api.requests.profile import ProfileRequest
from kernelserve_api.requests.table import OPERATIONS, operation_named

__all__ = [
    "OPERATIONS",
    "BatchRequest",
    "BatchStep",
    "OperationRequest",
    "ProfileRequest",
    "PutRequest",
    "Request",
    "operation_named",
]
