"""A client that is generated as the manual says is well typed, and works."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.servers import Server
from tests.system import manual

PAGE = Path(__file__).parents[2] / "docs" / "typescript.md"
GENERATE, RUN = manual.blocks(PAGE, "bash")
PROGRAM = "\n".join(manual.blocks(PAGE, "ts"))
TOKEN = "s3cret"

# Each line must fail to compile, in a function that is never called.
MISTAKES = [
    'ks.POST("/v1/reduse", { body: { x: [1], op: "max" } })',
    'ks.POST("/v1/reduce", { body: { x: [1] } })',
    'ks.POST("/v1/reduce", { body: { x: [1], op: "maxx" } })',
    'ks.POST("/v1/reduce", { body: { x: [1], op: "max", axis: 0 } })',
    'ks.POST("/v1/reduce", { body: { x: [1], op: "max", indices: "yes" } })',
    'ks.POST("/v1/softmax", { body: { x: "x" } })',
    'ks.POST("/v1/softmax", { body: { x: { data: [1], dtype: "float" } } })',
    'ks.POST("/v1/softmax", { body: { x: { fn: "abs", args: [{ fn: "sine", args: [1] }] } } })',
    'ks.POST("/v1/map", { body: { x: [1], steps: ["sine"] } })',
    'ks.POST("/v1/batch", { body: { steps: [{ operation: "reduce", x: [1] }] } })',
    'ks.DELETE("/v1/tensors/{id}")',
    'freed.error?.code === "missing"',
    "data?.run.kernel_ms.length",
]
USES = [
    '(await ks.GET("/v1/device")).data?.model === "any"',
    '(await ks.GET("/v1/replicas")).data?.replicas.map((each) => each.name.length)',
    '(await ks.GET("/v1/tensors")).data?.tensors.map((each) => each.bytes.toFixed())',
    '(verdict: components["schemas"]["Verdict"]) => verdict.problems.length',
]

pytestmark = [
    pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed"),
    pytest.mark.skipif(
        not os.environ.get("KERNELSERVE_TEST_INSTALL"),
        reason="it downloads the generator: set KERNELSERVE_TEST_INSTALL=1",
    ),
]


def example_calls(document):
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            content = route.get("requestBody", {}).get("content", {})
            if body := content.get("application/json", {}).get("example"):
                in_path = [each for each in route["parameters"] if each["in"] == "path"]
                values = {each["name"]: each.get("example", "any") for each in in_path}
                options = {"body": body} | ({"params": {"path": values}} if values else {})
                yield f'ks.{method.upper()}("{path}", {json.dumps(options)})'


def test_the_generated_client(cache_dir, tmp_path):
    with Server(device="cpu", cache_dir=cache_dir, token=TOKEN) as server:
        run = partial(
            manual.run_example, "sh", url=server.url, cache_dir=cache_dir, folder=tmp_path
        )
        (tmp_path / "package.json").write_text("{}")  # or npm would look in the folders above
        run(f"export KERNELSERVE_TOKEN={TOKEN}\n{GENERATE}")

        document = json.loads((tmp_path / "openapi.json").read_text())
        lines = [f"void ({use});" for use in (*USES, *example_calls(document))]
        lines += [f"// @ts-expect-error\nvoid ({mistake});" for mistake in MISTAKES]
        program = PROGRAM.replace("http://localhost:8000", server.url)
        (tmp_path / "main.mts").write_text("\n".join([program, "async () => {", *lines, "};"]))
        printed = run(f"export KERNELSERVE_TOKEN={TOKEN}\n{RUN}")

        assert printed.splitlines() == re.findall(r"console\.log.*// (.*)", PROGRAM)
        with server.client() as ks:
            assert ks.tensors()["count"] == 0
