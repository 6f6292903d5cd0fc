"""Raises KeyboardInterrupt at the places where Ctrl-C can."""

import contextlib
import gc
import itertools
import signal
import sys

import shmreplay

_OUR_CODE = shmreplay.__path__[0] + "/"


def runs_at(place, handler, call):
    """Makes the call, with the handler run at that place. Returns False if it has fewer places.

    A place is the start of a Python function, or the return of a built-in one, in the package or
    in `threading`.
    """
    places = itertools.count()

    def watch(frame, event, _):
        file = frame.f_code.co_filename
        is_watched = file.startswith(_OUR_CODE) or file.endswith("/threading.py")
        # An exception in a generator that is being dropped would only be printed.
        is_place = event == "c_return" or (event == "call" and frame.f_code.co_name != "<genexpr>")
        if is_watched and is_place and next(places) == place:
            handler()

    gc.disable()  # finalizers of other tests' objects swallow exceptions too
    try:
        sys.setprofile(watch)
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(places) > place


def interrupts_at(place, call):
    try:
        was_reached = runs_at(place, lambda: signal.default_int_handler(signal.SIGINT, None), call)
    except KeyboardInterrupt:
        return True
    assert not was_reached, "the interrupt was swallowed"
    return False


def each_place(step=1):
    """`for interrupt in each_place():` goes on until `interrupt(call)` has no place left."""
    outcomes = [True]
    for place in itertools.count(step=step):
        yield lambda call, place=place: outcomes.append(interrupts_at(place, call))
        if not outcomes[-1]:
            assert place >= 5
            return


@contextlib.contextmanager
def real_interrupts():
    """Gives `interrupt(call, delay)`, which repeats the call until a real signal ends it."""
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    test_timeout = signal.setitimer(signal.ITIMER_REAL, 0)

    def interrupt(call, delay):
        try:
            # It repeats, so that a hang or a swallowed signal cannot outlast the test's timeout.
            signal.setitimer(signal.ITIMER_REAL, delay, 10)
            while True:
                call()
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)

    try:
        yield interrupt
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *test_timeout)
