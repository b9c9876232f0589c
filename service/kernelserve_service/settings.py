"""Every setting of the service. Each is also a flag and a `KERNELSERVE_` variable."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import ByteSize, Field, FilePath, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from kernelserve_api.errors import InvalidRequest, LimitExceeded
from kernelserve_api.fields import ModelT, replaced
from kernelserve_api.formats.requests import Limits
from kernelserve_api.functions import MAX_CHAIN_LENGTH

ENV_PREFIX = "KERNELSERVE_"
ORIGIN = r"[a-z][a-z0-9+.-]*://(?P<host>[a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?"

try:
    DEFAULT_CACHE_DIR = user_cache_path("kernelserve").expanduser()
except RuntimeError:
    # A user with no home keeps kernels in memory: in a shared folder, others could plant code.
    DEFAULT_CACHE_DIR = Path("/nonexistent/.cache/kernelserve")

Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _setting(default: object, description: str, **rules: Any) -> Any:
    return Field(default, description=description, **rules)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8000, "The port to listen on; 0 picks a free one.", ge=0, le=65535)
    unix_socket: Path | None = _setting(None, "Also listen here, for the socket's owner alone.")
    device: str = _setting(
        "auto",
        "auto, hip[:N], cuda[:N], cpu, sim:64 or sim:32. "
        "For several, behind HAProxy: hip:all, cuda:all, or a list such as hip:0,hip:2.",
    )
    cache_dir: Path = _setting(DEFAULT_CACHE_DIR, "Where compiled kernels are kept.")
    replica: str | None = _setting(
        None,
        "This replica's name behind a balancer; HOSTNAME-PORT if unset.",
        pattern=r"^[A-Za-z0-9._-]{1,253}$",
    )

    token: SecretStr | None = _setting(None, "The bearer token that all routes but health need.")
    token_file: FilePath | None = _setting(None, "A file that holds the token.")
    no_auth: bool = _setting(False, "Listen beyond loopback with no token.")
    # With `str` in its type, its variable need not be JSON.
    allow_origin: tuple[str, ...] | str = _setting(
        (), "A web page's origin that may call a service with no token. Repeat it for more."
    )
    ssl_certfile: FilePath | None = _setting(None, "A PEM certificate chain, to serve TLS.")
    ssl_keyfile: FilePath | None = _setting(None, "The certificate's private key.")

    max_body_bytes: Size = _setting("4GiB", "The largest request body, as sent.")
    max_decompressed_bytes: Size = _setting("4GiB", "The largest body after gzip or deflate.")
    max_json_bytes: Size = _setting("64MiB", "The most JSON in a request.")
    max_json_depth: Count = _setting(32, "How deeply a request's JSON may nest.", le=200)
    max_output_bytes: Size = _setting("4GiB", "The largest reply.")
    max_work_bytes: Size = _setting("256GiB", "The most that a request's kernels read and write.")
    max_batch_steps: Count = _setting(1024, "The most steps in a batch.")
    max_batch_inputs: Count = _setting(16_384, "The most inputs of a batch.")
    max_chain_steps: Count = _setting(
        MAX_CHAIN_LENGTH, "The most device functions in a chain.", le=MAX_CHAIN_LENGTH
    )
    max_plan_bytes: Size = _setting("64MiB", "The most memory that a request's plan takes.")
    max_compiles: Count = _setting(2048, "The most kernels, not yet loaded, that a request needs.")
    max_profile_s: Seconds = _setting(
        600, "The longest time limit that a profile or an evaluation may ask for."
    )
    body_timeout_s: Seconds = _setting(300, "The time to send a body, or to take a reply.")

    max_connections: Count = _setting(4096, "The most open connections.")
    max_queue: Count = _setting(256, "The most requests in progress, running or waiting.")
    max_inflight_bytes: Size = _setting("16GiB", "The memory that requests in progress may hold.")
    max_resident_bytes: Size | None = _setting(
        None, "The quota of resident tensors; half of the device's memory if unset."
    )
    max_resident_tensors: Count = _setting(100_000, "The most resident tensors.")
    tensor_ttl_s: Seconds = _setting(3600, "How long a resident tensor lives after its last use.")
    max_prepared_batches: Count = _setting(256, "The most prepared batches that are kept.")
    max_prepared_bytes: Size = _setting("256MiB", "The most that their plans and arrays take.")

    allow_kernels: bool = _setting(False, "Compile and run callers' own kernels.")
    max_source_bytes: Size = _setting("1MiB", "The longest source of a caller's.")
    max_compile_s: Seconds = _setting(60, "The time to compile a caller's source.")
    max_compile_bytes: Size = _setting("2GiB", "The memory to compile a caller's source.")
    max_binary_bytes: Size = _setting("8MiB", "The largest binary of a caller's, with assembly.")
    max_log_bytes: Size = _setting("64KiB", "How much of a compiler's log or of printf is kept.")
    max_launch_s: Seconds = _setting(60, "The longest timeout that a caller's kernels may ask for.")
    max_program_bytes: Size = _setting("4GiB", "The most that a caller's kernels get as tensors.")
    max_variants: Count = _setting(256, "The most combinations that an evaluation tunes over.")
    max_custom_cache_bytes: Size = _setting("256MiB", "The disk space for callers' binaries.")

    kernel_timeout_s: Seconds = _setting(
        120, "A slice of a job has hung after this long, for each GiB of the job's memory."
    )
    drain_timeout_s: Seconds = _setting(30, "How long SIGTERM waits for requests in progress.")

    log_level: Literal["debug", "info", "warning", "error"] = _setting(
        "info", "debug, info (a line for each request), warning or error."
    )
    log_format: Literal["auto", "json", "text"] = _setting(
        "auto", "json, text, or auto: text on a terminal."
    )

    @field_validator("allow_origin")
    @classmethod
    def _as_browsers_send_them(cls, given: tuple[str, ...] | str) -> tuple[str, ...]:
        text = given if isinstance(given, str) else ",".join(given)
        origins = [each.removesuffix("/") for each in text.lower().replace(",", " ").split()]
        if not all(re.fullmatch(f"null|{ORIGIN}", each) for each in origins):
            raise ValueError("an origin is SCHEME://HOST[:PORT], such as https://example.com")
        return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins)

    @cached_property
    def limits(self) -> Limits:
        """Those that apply while a request is read."""
        return Limits(
            json_bytes=self.max_json_bytes,
            json_depth=self.max_json_depth,
            batch_steps=self.max_batch_steps,
            batch_inputs=self.max_batch_inputs,
            chain_steps=self.max_chain_steps,
        )

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Settings from `given`, then from the environment. A mistake is one line of text."""
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            value = "" if name == "token" else f" cannot be {first['input']!r}"
            raise InvalidRequest(
                f"{flag(name)} ({ENV_PREFIX}{name.upper()}){value}: {first['msg']}", field=name
            ) from None

    def check(self, limit: str, amount: float, what: str) -> None:
        """Refuse an amount above the setting `limit`. `what` has a `{}` for the amount."""
        if amount > getattr(self, limit):
            raise self.exceeded(limit, what.format(f"{amount:,}"))

    def limited(self, request: ModelT, field: str, limit: str) -> ModelT:
        """Refuse a field that was set above the limit. One left at its default is lowered."""
        value, most = getattr(request, field), getattr(self, limit)
        if field in request.model_fields_set:
            self.check(limit, value, field + " is {}")
        return replaced(request, {field: most}) if value > most else request

    def exceeded(self, limit: str, what: str) -> LimitExceeded:
        return LimitExceeded(f"{what}; the limit is {getattr(self, limit):,} ({flag(limit)})")
