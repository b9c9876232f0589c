"""Every operation's model, by name."""

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.requests import distributions, operations, quantization, statistics, training
from kernelserve_api.requests.operations import OperationRequest

_MODELS: tuple[type[OperationRequest], ...] = (
    operations.LayernormRequest,
    operations.ReduceRequest,
    operations.RmsnormRequest,
    operations.GroupnormRequest,
    operations.SoftmaxRequest,
    operations.MapRequest,
    statistics.DescribeRequest,
    statistics.LogsumexpRequest,
    statistics.CompareRequest,
    distributions.HistogramRequest,
    distributions.QuantileRequest,
    quantization.QuantizeRequest,
    training.LayernormBackwardRequest,
    training.RmsnormBackwardRequest,
    training.GroupnormBackwardRequest,
    training.SoftmaxBackwardRequest,
    training.BatchnormRequest,
    training.BatchnormBackwardRequest,
)
OPERATIONS = {model.operation: model for model in _MODELS}


def operation_named(name: object) -> type[OperationRequest]:
    if isinstance(name, str) and name in OPERATIONS:
        return OPERATIONS[name]
    message = f"operation: expected one of {', '.join(OPERATIONS)}, got {brief(name)}"
    raise InvalidRequest(message, field="operation")
