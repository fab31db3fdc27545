"""The engine for local epochs, which XLA makes several times as fast. TFF's own engine has no XLA.

This program runs in the sandbox, where it sees no data folder. It takes `messages` on its standard input, a socket:

    hold  A cohort's long arrays, to keep until the next. They are padded to `lengths`, since XLA compiles for each.
    call  Runs graph number `graph`, whose bytes come as a last tensor the first time. The arguments are the tensors,
          with what is held at the positions `held`. The answer is the result's tensors, or `fault`, or `failed`.

An empty message is answered with one, to show that the engine runs.
"""

import contextlib
import tempfile
import traceback
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

from program import cli


def serve(worker: connection.Connection) -> None:
    """Raises `EOFError` once the worker has gone."""
    from program.runtimes.in_process import graphs
    from program.runtimes.workers import messages
    from program_logic import errors

    known: dict[int, graphs.Graph] = {}
    held: dict[int, Any] = {}
    while True:
        fields, tensors = messages.decode(worker.recv_bytes())
        if not fields:
            worker.send_bytes(messages.encode({}))
            continue
        if "lengths" in fields:
            _hold(held, tensors, fields["lengths"])
            continue
        arguments = list(tensors)
        if fields["graph"] not in known:
            known[fields["graph"]] = graphs.Graph(arguments.pop().item())
        for position, field in fields["held"]:
            arguments.insert(position, held[field])
        try:
            answer = messages.encode({}, graphs.flatten(known[fields["graph"]](tuple(arguments))))
        except errors.DataError as error:
            answer = messages.encode({"fault": str(error)})
        except Exception as error:
            traceback.print_exc()
            answer = messages.encode({"failed": type(error).__name__})
        worker.send_bytes(answer)


def _hold(held: dict[int, Any], arrays: Sequence[Any], lengths: Sequence[int]) -> None:
    from program.runtimes.in_process import client_cache

    for field, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
        if len(held.get(field, ())) != length:
            held[field] = client_cache.untouched((length, *array.shape[1:]), array.dtype)
        held[field][: len(array)] = array


if __name__ == "__main__":
    cli.start_quickly()
    # Importing TensorFlow asks for this folder, and would search in vain for one that it can write to.
    tempfile.tempdir = "/"
    with contextlib.suppress(EOFError, ConnectionError):
        serve(connection.Connection(0))
