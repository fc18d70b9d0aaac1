"""The first thing that a local worker does. It imports no torch, which takes seconds in which a signal may come."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection


def hold(lifeline: Connection, import_path: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the driver's to answer
    os.dup2(2, 1)  # whatever a user's model prints stays out of the results
    sys.path[:] = import_path

    def end_with_driver() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)  # the driver is gone, perhaps killed, so nobody wants the result

    threading.Thread(target=end_with_driver, daemon=True).start()
