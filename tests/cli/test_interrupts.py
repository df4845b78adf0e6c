import _imp
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.machinery import ExtensionFileLoader

import pytest

import jaxunlearn as ju
from jaxunlearn.cli import cache, experiments, main
from tests.store.tables import ODD, customers, fit, found_in

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A job in the background starts with Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def press(*_):
    signal.raise_signal(signal.SIGINT)


def in_a_gc_callback():
    def once(*_):
        gc.callbacks.remove(once)
        press()

    gc.callbacks.append(once)
    gc.collect()


def in_a_finaliser():
    type("Doomed", (), {"__del__": press})()


def in_code_that_catches_everything():
    with contextlib.suppress(BaseException):
        press()


def in_an_import():
    try:
        press()
    except KeyboardInterrupt:
        raise ju.UnsupportedError("An extra is missing.") from None


@pytest.mark.parametrize(
    "where", [press, in_a_gc_callback, in_a_finaliser, in_code_that_catches_everything, in_an_import]
)
def test_ctrl_c_stops_a_command_wherever_it_lands(where, monkeypatch, capsys):
    reached = []

    def command(_):
        try:
            where()
            for _ in range(1000):
                time.sleep(0.005)
            reached.append("the end")
            return 0
        finally:
            if isinstance(sys.exception(), KeyboardInterrupt):
                time.sleep(0.05)
                press()
                reached.append("the end of the clean-up")

    def hooks():
        return signal.getsignal(signal.SIGINT), sys.unraisablehook, signal.set_wakeup_fd(-1), threading.active_count()

    monkeypatch.setattr(experiments, "_demo", command)
    before = hooks()
    assert main(["demo"]) == 130
    assert capsys.readouterr().err == "jaxunlearn: interrupted\n"
    assert reached == ([] if where is in_an_import else ["the end of the clean-up"])
    assert hooks() == before


def test_ctrl_c_waits_until_a_compiled_module_is_set_up(monkeypatch):
    reached = []

    def command(_):
        with monkeypatch.context() as patch:
            patch.setattr(_imp, "exec_dynamic", lambda module: press() or reached.append(module))
            ExtensionFileLoader("name", "path").exec_module("the module")
        return 0

    monkeypatch.setattr(experiments, "_demo", command)
    assert (main(["demo"]), reached) == (130, ["the module"])


def test_a_handler_of_the_callers_own_is_left_in_charge(monkeypatch):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    monkeypatch.setattr(experiments, "_demo", lambda _: press() or 0)
    assert (main(["demo"]), heard) == (0, [True])


PROGRAM = """
import atexit, contextlib, hashlib, os, runpy, signal, threading
from jaxunlearn.cli import experiments, interrupts

interrupts._GRACE_SECONDS = 0.2

def press():
    os.kill(os.getpid(), signal.SIGINT)

def dropped(_):
    with contextlib.suppress(BaseException):
        press()
    return 0

def in_compiled_code(_):
    threading.Timer(0.1, press).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

def at_exit(_):
    atexit.register(press)
    return 0

def while_threads_end(_):
    threading.Thread(target=lambda: threading.main_thread().join() or press()).start()
    return 0

experiments._demo = {}
runpy.run_module("jaxunlearn", run_name="__main__", alter_sys=True)
"""


@pytest.mark.parametrize("when", ["dropped", "in_compiled_code", "while_threads_end", "at_exit"])
def test_the_program_ends_with_130(when):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(when), "demo"], capture_output=True, timeout=30)
    assert (done.returncode, done.stderr) == (130, b"jaxunlearn: interrupted\n")


@pytest.mark.parametrize(("step", "erased"), [("mkdir", False), ("fsync", False), ("replace", True), ("rmdir", True)])
def test_an_interrupted_request_leaves_the_store_as_before_or_as_after(step, erased, tmp_path, monkeypatch):
    store, call = fit(tmp_path / "store", customers(60)), getattr(os, step)
    (old,) = store.folder.glob("arrays-*")
    is_the_moment = {
        "mkdir": lambda path, *_: os.fspath(path).startswith(os.fspath(store.folder / "arrays-")),
        "fsync": lambda *_: True,
        "replace": lambda _, target: target == store.folder / "manifest.json",
        "rmdir": lambda *_: True,
    }[step]

    def interrupted(*arguments, **options):
        call(*arguments, **options)
        swapped = old.name not in (store.folder / "manifest.json").read_text()
        if is_the_moment(*arguments) and swapped == erased:
            monkeypatch.setattr(os, step, call)
            press()

    monkeypatch.setattr(cache, "use_compilation_cache", lambda: None)
    monkeypatch.setattr(os, step, interrupted)
    assert main(["forget", str(store.folder), "--subjects", ODD["customer"]]) == 130
    # Before the store is opened, since that would tidy it.
    assert len(list(store.folder.glob("arrays-*"))) == 1
    assert bool(found_in(store.folder, [ODD["customer"]])) == (not erased)
    assert (store.verify(), len(store.log())) == ([], 1 + erased)
