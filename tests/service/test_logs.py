"""The log's queue, in a process of its own, since configuring logs is global."""

import json
import re
import subprocess
import sys

PROGRAM = """
import logging, os
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry import logs

logs.configure(Settings(log_format={format!r}))
{body}
logging.shutdown()
os._exit(0)
"""


def start(body, format="json"):
    command = [sys.executable, "-c", PROGRAM.format(body=body, format=format)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def test_events_and_records_are_written_in_order_before_a_sudden_exit():
    body = """
logs.event(logging.INFO, "first", count=1)
logs.event(logging.DEBUG, "too detailed")
logging.getLogger("other").error("second %d", 2, exc_info=KeyError("key"))
"""
    first, second = map(json.loads, start(body).communicate(timeout=60)[1].splitlines())
    assert list(first) == ["time", "level", "message", "count"]
    assert (first["level"], first["message"], first["count"]) == ("info", "first", 1)
    assert (second["message"], second["traceback"]) == ("second 2", "KeyError: 'key'\n")


def test_the_text_format():
    _, log = start('logs.event(logging.WARNING, "slow", ms=2)', "text").communicate(timeout=60)
    assert re.fullmatch(r"\d\d:\d\d:\d\d warning slow ms=2\n", log)


def test_while_nobody_reads_the_oldest_lines_are_dropped():
    body = """
for number in range(30_000):
    logs.event(logging.INFO, "line", number=number)
print("logged", flush=True)
input()
"""
    with start(body) as process:
        assert process.stdout.readline() == "logged\n"
        numbers = []
        while 29_999 not in numbers[-1:]:
            numbers.append(json.loads(process.stderr.readline())["number"])
        process.communicate("\n", timeout=60)
    assert numbers[-20_000:] == list(range(10_000, 30_000))
    assert len(numbers) < 30_000
