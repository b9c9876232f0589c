"""The processes that parse large JSON: their deaths, their callers' departures, and their ends."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest

from kernelserve import InvalidRequest, OutOfMemory
from kernelserve_api.fields import integer
from kernelserve_service.http import inference, messages
from kernelserve_service.node.job import CallerGone
from kernelserve_service.node.parsers import ParserProcesses
from tests.held import Hold
from tests.service.parses import (
    Becomes,
    Caller,
    die,
    die_in_mid_result,
    imported_modules,
    wait_at_hold,
)
from tests.service.support import MIB, eventually, is_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")


@pytest.fixture(scope="module")
def parsers():
    parsers = ParserProcesses()
    yield parsers
    parsers.close()


def call(parsers, work):
    return asyncio.run(parsers.call(Caller().job, work))


async def started(parsers, caller, folder, is_waiting):
    parse = asyncio.create_task(parsers.call(caller.job, partial(wait_at_hold, folder)))
    await asyncio.to_thread(eventually, is_waiting)
    return parse, int(Path(folder, "pid").read_text())


@pytest.mark.parametrize(
    "fatal",
    [partial(print, Becomes(die), bytes(4 * MIB)), die, die_in_mid_result],
    ids=["reading", "parsing", "writing"],
)
def test_a_death_costs_only_its_own_parse(parsers, tmp_path, fatal):
    async def test():
        with Hold(tmp_path).held() as is_waiting:
            neighbour, _ = await started(parsers, Caller(), tmp_path, is_waiting)
            with pytest.raises(OutOfMemory, match="killed"):
                await parsers.call(Caller().job, fatal)
            assert await parsers.call(Caller().job, partial(len, bytes(4 * MIB))) == 4 * MIB
        assert await neighbour == "done"

    asyncio.run(test())


def test_the_death_of_a_nursery_in_mid_parse_costs_nothing(parsers, tmp_path):
    async def test():
        with Hold(tmp_path).held() as is_waiting:
            parse, pid = await started(parsers, Caller(), tmp_path, is_waiting)
            os.kill(os.getpgid(pid), signal.SIGKILL)
        assert await parse == "done"

    asyncio.run(test())
    assert call(parsers, int) == 0


def test_a_parse_ends_when_its_caller_leaves(parsers, tmp_path):
    async def test():
        caller = Caller()
        with Hold(tmp_path).held() as is_waiting:
            parse, pid = await started(parsers, caller, tmp_path, is_waiting)
            caller.leave()
            with pytest.raises(CallerGone):
                await parse
            assert not is_running(pid)

    asyncio.run(test())
    assert call(parsers, int) == 0


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("end", [CallerGone, OutOfMemory, ValueError])
def test_a_parse_that_ends_badly_lets_go_of_its_body_at_once(parsers, tmp_path, end):
    causes = {CallerGone: (wait_at_hold, tmp_path), OutOfMemory: (die,), ValueError: (int, "x")}

    async def test():
        caller, work = Caller(), partial(*causes[end])
        with Hold(tmp_path).held() as is_waiting:
            parse = asyncio.create_task(parsers.call(caller.job, work))
            if end is CallerGone:
                await asyncio.to_thread(eventually, is_waiting)
                caller.leave()
            await asyncio.wait([parse])
        assert type(parse.exception()) is end
        return weakref.ref(work)

    work = asyncio.run(test())
    eventually(lambda: work() is None, timeout=5)


def test_a_parser_yields_the_processor_and_keeps_no_memory(parsers):
    assert call(parsers, partial(os.nice, 0)) == min(os.nice(0) + 5, 19)
    assert not is_running(call(parsers, os.getpid))


def test_a_parse_does_not_begin_by_importing_its_reader(parsers):
    assert {messages.__name__, inference.__name__} - call(parsers, imported_modules) == set()


def test_a_result_is_unpickled_off_the_event_loop(parsers):
    assert call(parsers, partial(Becomes, threading.get_ident)) != threading.get_ident()


def test_a_refusal_comes_back_as_it_was_raised(parsers):
    with pytest.raises(InvalidRequest, match="expected an integer"):
        call(parsers, partial(integer, "one"))


def test_a_parse_ends_with_a_service_that_is_killed(tmp_path):
    program = "from tests.service.parses import act_as_service; act_as_service()"
    command, root = [sys.executable, "-c", program, tmp_path], Path(__file__).parents[2]
    with Hold(tmp_path).held() as is_waiting, subprocess.Popen(command, cwd=root) as service:
        try:
            eventually(is_waiting, timeout=120)
            parser = int(Path(tmp_path, "pid").read_text())
            nursery = os.getpgid(parser)
        finally:
            service.kill()
        eventually(lambda: not is_running(parser) and not is_running(nursery))
