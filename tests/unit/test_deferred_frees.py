import threading

from kernelserve_kernels.devices.deferred import DeferredFrees


def test_a_free_that_blocks_holds_up_only_those_who_wait():
    frees, kernel_ended, done = DeferredFrees(), threading.Event(), []
    frees.submit(lambda: done.append(kernel_ended.wait(30)))
    frees.submit(lambda: done.append("second"))
    assert done == []
    kernel_ended.set()
    frees.wait()
    assert done == [True, "second"]
    frees.close()


def test_closing_finishes_the_queue_and_later_ones_are_done_in_place():
    frees, threads = DeferredFrees(), []
    frees.submit(lambda: threads.append(threading.current_thread().name))
    frees.close()
    frees.submit(lambda: threads.append(threading.current_thread().name))
    frees.wait()
    assert threads == ["frees", threading.current_thread().name]
