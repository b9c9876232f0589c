"""Write a file so that it is either complete or untouched."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kernelserve_api.errors import InvalidRequest


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well.

    Enter it before the work that fills it, so that a bad path costs no time.
    """
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".kernelserve-{secrets.token_hex(6)}.part")
    try:
        if target.exists() and not target.is_file():
            raise InvalidRequest(f"cannot write {path}: it is not a regular file")
        with ExitStack() as cleanup:
            with draft.open("xb") as file:
                cleanup.callback(draft.unlink, missing_ok=True)
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
            draft.replace(target)
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror or error}") from None


def check_writable(path: Path) -> None:
    """For work so long that a draft would be left behind if it were killed."""
    with suppress(_Trial), replacing(path):
        raise _Trial


class _Trial(Exception):
    pass
