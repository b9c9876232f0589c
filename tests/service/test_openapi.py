"""The OpenAPI document tells the truth."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies

from kernelserve_service.http.routes import ROUTES
from tests.servers import HAS_LANDLOCK, Server
from tests.service.support import JSON, get, post

schemathesis = pytest.importorskip("schemathesis", reason="needs schemathesis")
checks = pytest.importorskip("schemathesis.specs.openapi.checks")

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
EXAMPLES = int(os.environ.get("KERNELSERVE_TEST_EXAMPLES", "10"))


@pytest.fixture(scope="module")
def bounded(cache_dir):
    """Limits low enough that no generated request is slow, or fills the store."""
    limits = {"max_work_bytes": "1MiB", "max_output_bytes": "1MiB", "max_profile_s": 5}
    limits |= {"max_program_bytes": "1MiB", "max_launch_s": 5}
    with Server(
        device="cpu", cache_dir=cache_dir, allow_kernels=HAS_LANDLOCK or None, **limits
    ) as server:
        yield server


@pytest.fixture(scope="module")
def api(bounded):
    return schemathesis.openapi.from_url(f"{bounded.url}/openapi.json")


def test_the_document_is_valid_and_has_every_route(bounded, api):
    api.validate()
    described = {(m.upper(), path) for path, item in api.raw_schema["paths"].items() for m in item}
    assert described == {(*route.methods, route.path) for route in ROUTES}
    assert "openapi.json" in get(f"{bounded.url}/docs").text


@pytest.mark.parametrize("path", [route.path for route in ROUTES if "POST" in route.methods])
def test_each_example_works_and_its_reply_fits_the_schema(api, path):
    if not HAS_LANDLOCK and path in ("/v1/launch", "/v1/evaluate", "/v1/compile"):
        pytest.skip("callers' kernels need Landlock")
    for method, status in (("PUT", 204), ("POST", 200)):
        if described := api.raw_schema["paths"][path].get(method.lower()):
            in_path = (each for each in described.get("parameters", ()) if each["in"] == "path")
            case = api[path][method].Case(
                body=described["requestBody"]["content"][JSON]["example"],
                media_type=JSON,
                path_parameters={each["name"]: each["example"] for each in in_path},
            )
            reply = case.call_and_validate(checks=CHECKS, timeout=60)
            assert reply.status_code == status, reply.text


@pytest.mark.parametrize("path", ["/v1/tensors/{id}", "/v1/tensors/{id}/summary"])
@pytest.mark.parametrize("x", [[], [1, "NaN", "Infinity"], {"dtype": "int8", "data": 3}])
def test_replies_about_a_real_tensor_fit_the_schema(bounded, api, path, x):
    tensor = post(f"{bounded.url}/v1/tensors", json={"x": x}).json()["id"]
    case = api[path]["GET"].Case(path_parameters={"id": tensor})
    assert case.call_and_validate(checks=CHECKS, timeout=60).status_code == 200


@pytest.mark.parametrize(
    ("method", "path"),
    [
        (*route.methods, route.path)
        for route in ROUTES
        if "POST" in route.methods or route.openapi_extra["parameters"]
        if "{version}" not in route.path
    ],
)
def test_no_generated_request_gets_a_500_or_a_reply_outside_the_schema(api, method, path):
    operation = api[path][method]
    cases = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @settings(
        max_examples=EXAMPLES,
        phases=[Phase.generate],
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.one_of(cases))
    def send(case):
        case.call_and_validate(checks=CHECKS, timeout=60)

    send()
