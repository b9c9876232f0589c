"""Every route of the service. Each module has one of FastAPI's routers."""

from fastapi.routing import APIRoute

from kernelserve_service.http.routes import (
    calls,
    custom,
    inference,
    operations,
    overview,
    prepared,
    profile,
    status,
    tensors,
)

ROUTERS = [
    module.router
    for module in (
        prepared,  # first, since routes are tried in order and it has few
        operations,
        custom,
        tensors,
        calls,
        profile,
        status,
        overview,
        inference,
    )
]
ROUTES = [route for router in ROUTERS for route in router.routes if isinstance(route, APIRoute)]
