"""Prints what a user of the installed kernelserve can rely on, one fact a line.

It runs under each release too, so it imports nothing from the tests. Give it a cache folder.
"""

import enum
import inspect
import sys

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import kernelserve
import kernelserve_service
from kernelserve_service.__main__ import main
from kernelserve_service.settings import Settings

OPERATIONS = ("layernorm", "rmsnorm", "groupnorm", "softmax", "reduce", "map")
MADE_BY_THE_SDK = (
    "Batch",
    "Expression",
    "Placeholder",
    "RemoteTensor",
)  # with private constructors


def is_ours(kind):
    return kind.__module__.startswith("kernelserve")


def python_names(name, thing):
    yield name
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{key} = {member.value}" for key, member in thing.__members__.items())
    elif inspect.isclass(thing) and issubclass(thing, BaseModel):
        for key, field in thing.model_fields.items():
            yield f"{name}.{key}"
            if not field.is_required():
                yield f"{name}.{key} = {field.get_default(call_default_factory=True)!r}"
    elif inspect.isclass(thing):
        if issubclass(thing, Exception):
            yield from (f"{name} is a {base.__name__}" for base in thing.__mro__)
        keys = {key for base in thing.__mro__ if is_ours(base) for key in vars(base)}
        for key in keys - {"__init__"} if name.endswith(MADE_BY_THE_SDK) else keys:
            member = getattr(thing, key, None)
            if not key.startswith("_") or (key.endswith("__") and inspect.isfunction(member)):
                yield from python_names(f"{name}.{key}", member)
    elif inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            spelling = parameter.replace(annotation=parameter.empty, default=parameter.empty)
            if parameter.kind != parameter.POSITIONAL_ONLY:
                yield f"{name} takes {spelling}"
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name} takes {spelling} in place {place}"
            if parameter.default is not parameter.empty:  # A required one may gain a default.
                yield f"{name} has {spelling} = {parameter.default!r}"


def commands(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", subcommand)


def routes(url):
    for path, methods in httpx.get(f"{url}/openapi.json").json()["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            for parameter in route.get("parameters", ()):
                yield f"{method.upper()} {path} takes {parameter['name']} in its {parameter['in']}"


def metrics(url):
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            yield f"{family.type} {sample.name} {sorted(sample.labels.items())}"


def surface(cache_dir):
    for package in (kernelserve, kernelserve_service):
        for name in package.__all__:
            yield from python_names(f"{package.__name__}.{name}", getattr(package, name))
    yield from commands("kernelserve", typer.main.get_command(inspect.getmodule(main).build_app()))
    yield from python_names(Settings.model_config["env_prefix"], Settings)
    for device in ("cpu", "sim:64"):
        with (
            kernelserve_service.embedded(device, cache_dir=cache_dir) as url,
            kernelserve.Client(url) as ks,
        ):
            ks.reduce([1, 2], "max")  # so that the metrics have labels
            for operation in OPERATIONS:
                for instance in ks.instances(operation):
                    yield f"{device} runs {operation} on {instance.name} {instance.parameters}"
            yield from metrics(url)
            yield from routes(url)


if __name__ == "__main__":
    print(*sorted(set(surface(sys.argv[1]))), sep="\n")
