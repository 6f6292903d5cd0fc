"""Killing a child as earlyoom does, which frees its private memory before it has exited."""

import ctypes
import errno
import os
import signal

PIDFD_OPEN, PROCESS_MRELEASE = 434, 448  # on x86-64 and on aarch64

libc = ctypes.CDLL(None, use_errno=True)


def is_supported():
    """Linux has the call since 5.15, and a container's filter may still refuse it."""
    libc.syscall(PROCESS_MRELEASE, -1, 0)
    return ctypes.get_errno() == errno.EBADF


def kill_and_release(child):
    """Returns whether the child still had memory to release. Otherwise it was quicker to exit."""
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises for any other process
    pidfd = libc.syscall(PIDFD_OPEN, child, 0)
    if pidfd < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    try:
        os.kill(child, signal.SIGKILL)
        if libc.syscall(PROCESS_MRELEASE, pidfd, 0) == 0:
            return True
        if ctypes.get_errno() not in (errno.ESRCH, errno.EAGAIN):
            raise OSError(ctypes.get_errno(), "process_mrelease failed")
        return False
    finally:
        os.close(pidfd)


def keep_to_one_core():
    """For this thread and all that it starts. A victim then cannot exit while its killer runs."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
