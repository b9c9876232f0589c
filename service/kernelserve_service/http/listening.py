"""The port, with the token and the certificate that guard it."""

import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from kernelserve_api.errors import InvalidRequest
from kernelserve_service.settings import Settings

_OPEN_FILES = 65_536


def allow_open_files() -> None:
    """At the usual limit of 1,024, idle connections would leave a compile no files to open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def read_token(settings: Settings) -> bytes | None:
    if settings.token is not None and settings.token_file:
        raise InvalidRequest("give --token or --token-file, not both")
    if settings.token_file:
        try:
            token = settings.token_file.read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise InvalidRequest(f"cannot read {settings.token_file}: {why}") from None
    elif settings.token is not None:
        token = settings.token.get_secret_value().strip()
    else:
        return None
    if not (token and token.isascii() and token.isprintable()):
        raise InvalidRequest("the token must be one line of ASCII text, and not empty")
    return token.encode()


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile:
            raise InvalidRequest("--ssl-keyfile needs --ssl-certfile")
        return None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise InvalidRequest(
            f"--ssl-certfile and --ssl-keyfile are not a PEM certificate and its key: {error}"
        ) from None
    return context


def bind(settings: Settings, *, has_token: bool) -> socket.socket:
    """Claim the port before the slow work of opening a device, but accept nobody yet."""
    with _listening_errors(settings):
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not (has_token or settings.no_auth or ip_address(address[0]).is_loopback):
            raise InvalidRequest(
                f"listening on {settings.host} needs --token or --token-file, "
                "or --no-auth to let in anyone who can reach it"
            )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # a caller that never reads must not keep its place
            milliseconds = int(min(settings.body_timeout_s * 1e3, 2**31 - 1))
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        bound.bind(address)
        return bound


def listen(bound: socket.socket, settings: Settings) -> None:
    with _listening_errors(settings):
        bound.listen(socket.SOMAXCONN)


def url_of(bound: socket.socket, settings: Settings) -> str:
    host, port = bound.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    host = "localhost" if ip_address(host).is_unspecified else host
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def _listening_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(
            f"cannot listen on {settings.host} port {settings.port}: "
            f"{getattr(error, 'strerror', error)} (see --host and --port)"
        ) from None
