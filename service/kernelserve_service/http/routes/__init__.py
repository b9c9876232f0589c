"""Every route of the service."""

from kernelserve_service.http.routes import inference, operations, profile, status, tensors

ROUTES = (*operations.ROUTES, *tensors.ROUTES, *profile.ROUTES, *status.ROUTES, *inference.ROUTES)
