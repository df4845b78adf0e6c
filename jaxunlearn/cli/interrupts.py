"""Ctrl-C that always stops a command.

Python raises KeyboardInterrupt in whatever code runs next, and some code drops it: a finaliser, a failing import, and
above all the callback that JAX gives the garbage collector. So the signal is remembered, and raised until it arrives.
"""

import _thread
import atexit
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader
from pathlib import PurePath
from types import FrameType
from typing import Any, NoReturn, TypeVar

STATUS = 130

_REPEAT_SECONDS = 0.01
# For cleaning up, or for compiled code to return. Every writer can also be killed without loss.
_GRACE_SECONDS = 5.0

_T = TypeVar("_T")


def interruptible(call: Callable[[], _T]) -> _T:
    """`call()`, or KeyboardInterrupt if Ctrl-C was pressed, whatever became of the first one that it raised.

    If this process is the `jaxunlearn` command, Ctrl-C ends it instead: once `call` has cleaned up or has run out of
    time, or at any later moment. Any other program gets its own handlers back.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return call()  # the signal is ignored, or is the caller's to handle
    if whole_program := _is_the_command():
        signal.signal(signal.SIGINT, _end)  # in force again after the call, since Python's shutdown drops exceptions
        atexit.register(_last_of_all)
    watch = _Watch(whole_program)
    try:
        with watch.installed():
            try:
                watch.raises = True
                if watch.heard:
                    raise KeyboardInterrupt
                return call()
            finally:
                watch.raises = False
    finally:
        if watch.heard:
            if whole_program:
                _end()
            raise KeyboardInterrupt


def _is_the_command() -> bool:
    """Whether the running program is the console script or `python -m jaxunlearn`."""
    program = PurePath(getattr(sys.modules["__main__"], "__file__", None) or "")
    return (program.parent if program.name == "__main__.py" else program).name in ("jaxunlearn", "jaxunlearn.exe")


def _last_of_all() -> None:
    """From here on Python runs no handler, so the system takes over."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.freeze()  # or the last collection takes half a second with JAX loaded


def _end(*_: Any) -> NoReturn:
    """Without Python's own shutdown, which waits for threads that may still be compiling or training."""
    with contextlib.suppress(OSError):
        os.write(2, b"jaxunlearn: interrupted\n")
    os._exit(STATUS)


class _Watch:
    def __init__(self, whole_program: bool) -> None:
        self.heard = self.raises = False
        self._whole_program, self._over = whole_program, threading.Event()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        report = sys.unraisablehook

        def report_others(dropped: Any) -> None:
            if not self.heard:
                report(dropped)

        with contextlib.ExitStack() as undo:
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._handle))
            undo.callback(setattr, sys, "unraisablehook", report)
            sys.unraisablehook = report_others
            # A handler waits for compiled code to return, but this socket gets the signal's number at once.
            listener, speaker = map(undo.enter_context, socket.socketpair())
            speaker.setblocking(False)
            (thread := threading.Thread(target=self._insist, args=(listener,), daemon=True)).start()
            undo.callback(thread.join)
            undo.callback(speaker.shutdown, socket.SHUT_WR)
            # Undone before the socket is shut, or the thread's last interrupt would fail to write to it.
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(speaker.fileno(), warn_on_full_buffer=False))
            undo.callback(self._over.set)
            yield

    def _handle(self, _: int, frame: FrameType | None) -> None:
        self.heard = True
        if self.raises and not _is_cleaning_up() and not _is_loading_extension(frame):
            raise KeyboardInterrupt

    def _insist(self, listener: socket.socket) -> None:
        while (number := listener.recv(1)) and number[0] != signal.SIGINT:
            pass
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self._over.wait(_REPEAT_SECONDS):
            if self._whole_program and time.monotonic() > deadline:
                _end()
            _thread.interrupt_main()


def _is_cleaning_up() -> bool:
    """Whether an interrupt is already on its way out, through `except`, `finally` or `with`."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _is_loading_extension(frame: FrameType | None) -> bool:
    """An exception in the set-up of a compiled module, such as jaxlib's, crashes the process."""
    loading = ExtensionFileLoader.create_module.__code__, ExtensionFileLoader.exec_module.__code__
    while frame is not None and not any(frame.f_code is code for code in loading):
        frame = frame.f_back
    return frame is not None
