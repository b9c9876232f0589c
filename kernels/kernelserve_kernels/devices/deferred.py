"""A thread that frees a GPU's resources."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class DeferredFrees:
    """A driver frees nothing until the running kernel ends, and an event loop cannot wait for that.

    So whoever drops the last reference to a resource leaves the freeing to this thread.
    """

    def __init__(self) -> None:
        # Unlike an executor's, this queue may be used by a finalizer that interrupts its own user.
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="frees", daemon=True)
        self._thread.start()

    def submit(self, free: Callable[[], None]) -> None:
        """`free` must not raise. After `close`, it is done in place."""
        if self._is_closed:
            free()
        else:
            self._queue.put(free)

    def wait(self) -> None:
        """Until all that was submitted is done."""
        done = threading.Event()
        self.submit(done.set)
        while not done.wait(0.1) and self._thread.is_alive():  # It may be closed meanwhile.
            pass

    def close(self) -> None:
        self._is_closed = True
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        while free := self._queue.get():
            free()
            del free  # or what it refers to would live until the next one
