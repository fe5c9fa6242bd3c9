"""The worker's main program, which answers pickled requests from its parent over standard input and output.

It never imports the user's script, so that script needs no `__main__` guard. It reads
only between requests: on Windows, loading NumPy hangs if another thread is reading standard input.
"""

import os
import pickle
import sys
import threading
import time
from typing import IO, Any

_PARENT_POLL_S = 0.2


def send(pipe: IO[bytes], message: bytes) -> None:
    """Write a message, framed by an outer pickle so that a bad payload cannot corrupt the stream."""
    pickle.dump(message, pipe)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """The next message, or an empty one if the other end has gone."""
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return b""


def _exit_with_parent(parent: int) -> None:
    """End this process when its parent ends, however that happens, and even if a kernel hangs."""
    try:
        if sys.platform == "win32":
            import _winapi

            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
            _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        else:
            adopter = os.getppid()  # it changes when the parent dies, even if nobody reaps the parent
            while os.getppid() == adopter:
                os.kill(parent, 0)  # only asks whether it exists
                time.sleep(_PARENT_POLL_S)
    finally:
        os._exit(0)


def serve(parent: int) -> None:
    """Answer each (problem token, method, arguments) with (True, result) or (False, error)."""
    requests = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # So that a stray read cannot take a request, and a stray print cannot garble a reply.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()

    # Imported before the first request, so that the time they take counts as starting the worker.
    from workbench.errors import Error
    from workbench.search.measure.in_place_gpu import InPlaceGpuRunner
    from workbench.search.measure.in_place_simulator import InPlaceSimulatorRunner
    from workbench.search.measure.runner import BenchmarkRunner, TrialRunner
    from workbench.search.problems import Problem

    def runner_for(problem: Problem, device: int) -> TrialRunner:
        if not problem.signature.follows_c:
            return BenchmarkRunner(problem, device)
        return (InPlaceSimulatorRunner if problem.target.simulated else InPlaceGpuRunner)(problem, device)

    def reply(succeeded: bool, answer: Any) -> None:
        send(replies, pickle.dumps((succeeded, answer)))

    runners: dict[str, TrialRunner] = {}
    while request := receive(requests):
        try:
            (token, method, args), answer = pickle.loads(request), None
            if method == "load":
                runners[token] = runner_for(*args)
            elif method == "unload":
                del runners[token]
                if cupy := sys.modules.get("cupy"):
                    cupy.get_default_memory_pool().free_all_blocks()
            elif method != "ping":
                answer = getattr(runners[token], method)(*args)
        except Exception as error:
            # Sent while the error still holds the kernel: unloading one that hangs would wait for it.
            if isinstance(error, Error):
                reply(False, Error(error.step, error.culprit, error.reason, error.fix))
            else:
                reply(False, f"{type(error).__name__}: {error}")
        else:
            reply(True, answer)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
