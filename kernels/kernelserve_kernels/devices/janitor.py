"""A thread that frees a GPU's resources."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Janitor:
    """A driver frees nothing until the running kernel ends, and the thread that drops the last
    reference to a resource may be an event loop, which cannot wait for that."""

    def __init__(self) -> None:
        # Unlike an executor's, this queue may be used by a finalizer that interrupts its own user.
        self._chores: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="janitor", daemon=True)
        self._thread.start()

    def submit(self, chore: Callable[[], None]) -> None:
        """`chore` must not raise. After `close`, it is done in place."""
        if self._is_closed:
            chore()
        else:
            self._chores.put(chore)

    def wait(self) -> None:
        """Until all that was submitted is done."""
        done = threading.Event()
        self.submit(done.set)
        while not done.wait(0.1) and self._thread.is_alive():  # It may be closed meanwhile.
            pass

    def close(self) -> None:
        self._is_closed = True
        self._chores.put(None)
        self._thread.join()

    def _work(self) -> None:
        while chore := self._chores.get():
            chore()
            del chore  # or what it refers to would live until the next one
