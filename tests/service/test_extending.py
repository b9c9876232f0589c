"""A route, a dependency or a middleware that is added as FastAPI's manual says works."""

import hashlib
from typing import Annotated

import numpy as np
from fastapi import BackgroundTasks, Depends, Header, HTTPException, Request
from fastapi.middleware.cors import CORSMiddleware
from pydantic import BaseModel

from kernelserve_service.http import exchange, protocol
from kernelserve_service.http.exchange import Current
from kernelserve_service.http.replies import json_reply
from kernelserve_service.http.routes import operations
from tests.service.in_process import InProcess
from tests.service.support import (
    MIB,
    SUM,
    data,
    eventually,
    from_npy,
    get,
    metric,
    npy,
    post,
)

LARGE = np.arange(MIB, dtype=np.float32)


class Note(BaseModel):
    text: str


def negates_a_large_array(server):
    reply = post(f"{server.url}/v1/map?steps=neg", content=npy(LARGE))
    assert np.array_equal(from_npy(reply.content), -LARGE)
    return reply


def test_a_route_gets_its_body_parameters_errors_and_documentation(app):
    def author(x_author: Annotated[str, Header()]):
        if x_author == "nobody":
            raise HTTPException(404, "no such author")
        return x_author

    @app.post("/notes/{number}")
    def add(number: int, note: Note, by: Annotated[str, Depends(author)]):
        return {"number": number, "length": len(note.text), "by": by}

    with InProcess(app) as server:
        url, note = f"{server.url}/notes/3", {"text": "a" * MIB}
        reply = post(url, json=note, headers={"x-author": "me"})
        assert reply.json() == {"number": 3, "length": MIB, "by": "me"}
        assert "connection" not in reply.headers
        missing = post(url, json=note, headers={"x-author": "nobody"})
        assert (missing.status_code, missing.json()) == (404, {"detail": "no such author"})
        assert post(url, json={}).status_code == 422
        assert get(url).headers["allow"] == "POST"
        assert metric(server, "requests_total", route="/notes/{number}", status="200") == 1
        document = get(f"{server.url}/openapi.json").json()
    assert "/notes/{number}" in document["paths"]
    assert {"Note", "ReduceRequest"} <= document["components"]["schemas"].keys()


def test_a_route_can_use_the_node_and_leave_a_background_task(app):
    done = []

    @app.get("/count")
    async def count(current: Current, tasks: BackgroundTasks):
        tasks.add_task(done.append, "later")
        return json_reply(len(current.node.store))

    with InProcess(app) as server:
        assert get(f"{server.url}/count").json() == 0
        eventually(lambda: done == ["later"])


def test_a_dependency_of_the_built_in_routes_can_be_overridden(app):
    def refuse():
        raise HTTPException(418)

    app.dependency_overrides[exchange._current] = refuse
    with InProcess(app) as server:
        assert post(f"{server.url}/v1/tensors", json={"x": [1]}).status_code == 418


def test_a_router_s_dependency_guards_the_operations(app):
    def refuse():
        raise HTTPException(418)

    app.include_router(operations.router, prefix="/guarded", dependencies=[Depends(refuse)])
    with InProcess(app) as server:
        assert post(f"{server.url}/guarded/v1/reduce", json=SUM).status_code == 418


def test_middleware_sees_the_built_in_routes(app):
    @app.middleware("http")
    async def stamp(request: Request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = request.url.path
        return response

    app.add_middleware(CORSMiddleware, allow_origins=["http://localhost"])
    with InProcess(app) as server:
        reply = post(f"{server.url}/v1/reduce", json=SUM, headers={"origin": "http://localhost"})
        assert data(reply) == [6]
        assert reply.headers["x-stamp"] == "/v1/reduce"
        assert reply.headers["access-control-allow-origin"] == "http://localhost"
        assert negates_a_large_array(server).headers["x-stamp"] == "/v1/map"


def test_a_large_body_goes_straight_to_its_buffer_unless_a_middleware_listens(app, monkeypatch):
    diverted, receive_into = [], protocol.Connection.receive_into
    digest = hashlib.sha256()

    def noting(connection, rest):
        diverted.append(len(rest))
        return receive_into(connection, rest)

    async def listening(scope, receive, send):
        async def hashing():
            message = await receive()
            digest.update(message.get("body", b""))
            return message

        await app(scope, hashing, send)

    monkeypatch.setattr(protocol.Connection, "receive_into", noting)
    for served in (app, listening):
        with InProcess(served) as server:
            negates_a_large_array(server)
    assert len(diverted) == 1
    assert digest.digest() == hashlib.sha256(npy(LARGE)).digest()
