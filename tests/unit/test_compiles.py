"""How jobs share the compilers, with a compiler that waits for a permit."""

import asyncio
import threading

import numpy as np
import pytest

from kernelserve import BatchRequest, DeviceError, LimitExceeded, MapRequest
from kernelserve_api.functions import FUNCTION_NAMES
from kernelserve_api.requests import ProfileRequest
from kernelserve_kernels.jit.compilers import CompileAbandoned
from kernelserve_service.node.job import CallerGone
from tests.unit.paper import Caller, PaperCompiler, until

X = np.ones(8, np.float32)
NEGATE = MapRequest(x=X, steps="neg")
ONE_COMPILER = {"max_inflight_bytes": "512MiB"}


def new_kernels(count, last="exp"):
    chains = (["sin"] * length + [last] for length in range(count))
    return BatchRequest(steps=[{"operation": "map", "x": X, "steps": chain} for chain in chains])


class Slow:
    def __init__(self, device):
        self.started, self.abandoned, self.permits = [], 0, threading.Semaphore(0)
        device.compiler.compile = self.compile
        device.permits.release(100)

    def compile(self, source, is_wanted):
        self.started.append(source)
        while not self.permits.acquire(timeout=0.001):
            if not is_wanted():
                self.abandoned += 1
                raise CompileAbandoned
        return PaperCompiler().compile(source, is_wanted)


async def leave(*callers):
    for caller in callers:
        caller.leave()
    for caller in callers:
        with pytest.raises(CallerGone):
            await caller.reply


def test_compiles_end_with_their_callers_and_waiting_takes_no_thread(on_node):
    async def test(node, device):
        compiler, before = Slow(device), threading.active_count()
        names = [name for name in FUNCTION_NAMES if name.startswith(("ex", "lo", "co"))]
        callers = [Caller(node, new_kernels(9, name)) for name in names * 4]
        await until(lambda: compiler.started and all(each.job.claimed_bytes for each in callers))
        assert threading.active_count() - before <= 5 < len(callers)
        await leave(*callers)
        await until(lambda: compiler.abandoned == len(compiler.started))
        next_caller = Caller(node, NEGATE)
        await until(lambda: "arithmetic::neg(" in compiler.started[-1])
        compiler.permits.release()
        await next_caller.reply
        assert node.engine.cache.counts["compiled"] == 1

    on_node(test, **ONE_COMPILER)


def test_a_compile_goes_on_while_any_caller_wants_it(on_node):
    async def test(node, device):
        compiler = Slow(device)
        first, second = Caller(node, NEGATE), Caller(node, NEGATE)
        await until(lambda: compiler.started and second.job.claimed_bytes)
        await leave(first)
        compiler.permits.release()
        await second.reply
        assert len(compiler.started) == 1

    on_node(test)


def test_a_kernel_on_disk_waits_for_no_compile(on_node):
    async def first_life(node, device):
        device.permits.release()
        await Caller(node, NEGATE).reply

    async def second_life(node, device):
        compiler, greedy = Slow(device), Caller(node, new_kernels(20))
        await until(lambda: compiler.started)
        assert (await Caller(node, NEGATE).reply).runs["map"]["cache"] == "disk"
        await leave(greedy)

    on_node(first_life)
    on_node(second_life, **ONE_COMPILER)


def test_one_new_kernel_does_not_wait_for_all_of_another_job_s(on_node):
    async def test(node, device):
        compiler, greedy = Slow(device), Caller(node, new_kernels(20))
        await until(lambda: compiler.started)
        modest = Caller(node, NEGATE)
        await until(node.engine.cache._compilers._work_queue.qsize)
        for _ in range(20):
            count = len(compiler.started)
            if "arithmetic::neg(" in compiler.started[-1]:
                break
            compiler.permits.release()
            await until(lambda count=count: len(compiler.started) > count)
        compiler.permits.release()
        await modest.reply
        assert not greedy.reply.done()
        await leave(greedy)

    on_node(test, **ONE_COMPILER)


def test_too_many_new_kernels_are_refused_before_any_is_compiled(on_node):
    async def test(node, device):
        compiler = Slow(device)
        with pytest.raises(LimitExceeded, match=r"4 kernels.*--max-compiles"):
            await Caller(node, new_kernels(4)).reply
        assert compiler.started == []

    on_node(test, max_compiles=3)


@pytest.mark.usefixtures("no_collector")
def test_a_profile_that_outlives_a_failed_compile_frees_its_memory_at_once(on_node):
    def compile_no_norms(source, is_wanted):
        if "struct Tile" in source:
            raise DeviceError("no", code="compile_failed")
        return PaperCompiler().compile(source, is_wanted)

    async def test(node, device):
        device.compiler.compile = compile_no_norms
        device.permits.release(1000)
        *_, report = await Caller(node, ProfileRequest(operation="softmax", shape=(4, 4))).reply
        assert {result.ok for result in report.results} == {False}
        await until(lambda: device.pool.used_bytes == 0)

    on_node(test)


def test_a_queued_job_keeps_a_program_that_the_cache_evicts(on_node):
    async def test(node, device):
        device.permits.release()
        await Caller(node, NEGATE).reply
        running = Caller(node, NEGATE)
        await until(lambda: len(device.submissions) == 2)
        queued = Caller(node, NEGATE)
        await until(lambda: queued.job.claimed_bytes)
        node.engine.cache._programs.clear()
        device.permits.release(2)
        replies = await asyncio.gather(running.reply, queued.reply)
        assert [reply.runs["map"]["cache"] for reply in replies] == ["memory"] * 2

    on_node(test)


@pytest.mark.parametrize(
    ("threads", "budget", "compilers"), [(3, "16GiB", 3), (64, "16GiB", 8), (64, "1GiB", 2)]
)
def test_compilers_are_as_many_as_cores_and_memory_allow(
    on_node, monkeypatch, threads, budget, compilers
):
    async def test(node, device):
        assert node.engine.cache.compilers == compilers

    monkeypatch.setenv("KERNELSERVE_THREADS", str(threads))
    on_node(test, max_inflight_bytes=budget)
