"""What programs meet at the pages' paths. tests/system/test_browser.py has the browser."""

import pytest

from tests.service.support import assert_error, get, request

BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


@pytest.mark.parametrize("accept", ["*/*", "application/json"])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_program_finds_no_route_at_the_root(server, method, accept):
    reply = request(method, server.url, headers={"accept": accept})
    assert_error(reply, 404, "not_found", "/docs")


def test_only_the_pages_and_their_files_need_no_token(server, start_server):
    guarded = start_server(token="s3cret")
    for path in ("/", "/docs", "/pages/status.js", "/pages/swagger-ui.css"):
        reply = get(guarded.url + path, headers=BROWSER)
        assert reply.status_code == 200
        assert reply.content == get(server.url + path, headers=BROWSER).content
        assert "default-src 'self'" in reply.headers["content-security-policy"]
        assert request("HEAD", guarded.url + path, headers=BROWSER).status_code == 200
    for path in ("/openapi.json", "/v1/status", "/pages/", "/pages/%2e%2e/__init__.py"):
        assert_error(get(guarded.url + path, headers=BROWSER), 401, "unauthorized")
    assert_error(get(guarded.url), 401, "unauthorized")
