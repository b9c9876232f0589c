import threading

from kernelserve_kernels.devices.janitor import Janitor


def test_a_chore_that_blocks_holds_up_only_those_who_wait():
    janitor, kernel_ended, done = Janitor(), threading.Event(), []
    janitor.submit(lambda: done.append(kernel_ended.wait(30)))
    janitor.submit(lambda: done.append("second"))
    assert done == []
    kernel_ended.set()
    janitor.wait()
    assert done == [True, "second"]
    janitor.close()


def test_closing_finishes_the_chores_and_later_ones_are_done_in_place():
    janitor, threads = Janitor(), []
    janitor.submit(lambda: threads.append(threading.current_thread().name))
    janitor.close()
    janitor.submit(lambda: threads.append(threading.current_thread().name))
    janitor.wait()
    assert threads == ["janitor", threading.current_thread().name]
