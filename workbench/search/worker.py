"""The process that candidates run in: `python -m workbench.search.worker`.

It reads pickled requests from its parent on standard input, and answers each on standard output. Being a
program of its own, it never imports the user's script, which so needs no `__main__` guard.
"""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

_LENGTH_BYTES = 8


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_LENGTH_BYTES, "big"))
    pipe.write(message)
    pipe.flush()


def listen(pipe: IO[bytes], at_end: Callable[[], object]) -> queue.SimpleQueue[bytes]:
    """A queue that a thread fills with the messages from a pipe."""
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def pump() -> None:
        with suppress(OSError), pipe:
            while length := int.from_bytes(pipe.read(_LENGTH_BYTES), "big"):
                if len(message := pipe.read(length)) == length:
                    messages.put(message)
        at_end()

    threading.Thread(target=pump, daemon=True).start()
    return messages


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a stray print cannot garble a reply
    # When the parent ends, however it does, the pipe closes, and this process goes even if a kernel hangs.
    requests = listen(os.fdopen(os.dup(sys.stdin.fileno()), "rb"), lambda: os._exit(0))

    from workbench.errors import Error
    from workbench.search.rig import Rig

    rigs: dict[str, Rig] = {}
    while True:
        request = requests.get()
        try:
            (token, method, args), answer = pickle.loads(request), None
            if method == "load":
                rigs[token] = Rig(*args)
            elif method == "unload":
                del rigs[token]
                if cupy := sys.modules.get("cupy"):
                    cupy.get_default_memory_pool().free_all_blocks()
            else:
                answer = getattr(rigs[token], method)(*args)
            reply: tuple[bool, Any] = (True, answer)
        except Error as error:
            reply = (False, Error(error.step, error.culprit, error.reason, error.fix))
        except Exception as error:
            reply = (False, f"{type(error).__name__}: {error}")
        send(replies, pickle.dumps(reply))


if __name__ == "__main__":
    serve()
