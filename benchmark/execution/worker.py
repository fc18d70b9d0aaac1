"""A local worker. Requests arrive on stdin; progress, messages and results leave on stdout."""

import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the driver's to answer
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a user's model prints stays out of the replies
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # and no library that loads later touches the requests
    requests: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(incoming))
        os._exit(0)  # the driver is gone, perhaps killed, so nobody wants the result

    def reply(kind: str, value: Any) -> None:
        outgoing.write(pickle.dumps((kind, value)))
        outgoing.flush()

    unreported, reported_at = 0, time.monotonic()

    def on_pass(passes: int) -> None:
        nonlocal unreported, reported_at
        unreported += passes
        if time.monotonic() - reported_at > 0.2:
            reply("passes", unreported)
            unreported, reported_at = 0, time.monotonic()

    from rvbench.execution.remote import run_request  # takes seconds, in which Ctrl-C must already be ignored

    # Only now, because on Windows numpy hangs as it loads while another thread waits for this pipe.
    threading.Thread(target=listen, daemon=True).start()
    while True:
        request, reused = pickle.loads(requests.get())
        reply("result", run_request(request, reused, on_pass, lambda line: reply("line", line)))
        unreported = 0


if __name__ == "__main__":
    main()
