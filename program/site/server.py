"""A worker's front door: admits a coordinator, and relays its bytes to an engine of its own.

An engine lives as long as its connection. So a coordinator that dies leaves nothing in the worker's memory, two
coordinators cannot disturb each other, and connecting again replaces an engine that crashed or hangs.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from typing import NoReturn

from program.site.sandbox import Sandbox
from program_logic import errors

log = logging.getLogger("fedlight")

_CHUNK_BYTES = 1 << 20
_HANDSHAKE_SECONDS = 10


async def serve(listener: socket.socket, sandbox: Sandbox, tls: ssl.SSLContext | None = None) -> NoReturn:
    """Serves until cancelled: with `tls` whomever that admits, and without it this user, on a Unix socket."""
    if tls is None and listener.family != socket.AF_UNIX:
        raise ValueError("A network port is never served without TLS.")
    listener.setblocking(False)
    async with asyncio.TaskGroup() as callers:
        while True:
            try:
                caller, address = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of descriptors, or the caller has gone. Neither may end the runs being served.
                await asyncio.sleep(0.1)
            else:
                callers.create_task(_attend(caller, address[0] if tls else "a local caller", sandbox, tls))


@contextlib.contextmanager
def serving_in_background(sandbox: Sandbox) -> Iterator[str]:
    """A worker on a thread of this process, for this user alone. Gives its gRPC target.

    Even `kill -9` leaves nothing: the engine dies with that thread, and an abstract socket has no file.
    """
    name = f"fedlight-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener, contextlib.closing(asyncio.new_event_loop()) as loop:
        listener.bind(f"\0{name}")
        listener.listen()
        thread = threading.Thread(target=loop.run_forever, name="worker", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(sandbox.check(), loop).result()
            asyncio.run_coroutine_threadsafe(serve(listener, sandbox), loop)
            yield f"unix-abstract:{name}"
        finally:
            asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def _attend(caller: socket.socket, name: str, sandbox: Sandbox, tls: ssl.SSLContext | None) -> None:
    try:
        from_caller, to_caller = await _admit(caller, tls)
    except OSError as error:
        caller.close()
        log.warning("Refused %s: %s", name, str(error) or "it hung up before showing a certificate")
        return
    try:
        async with sandbox.engine() as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            from_engine, to_engine = await asyncio.open_connection(sock=connection, limit=_CHUNK_BYTES)
            await asyncio.gather(_relay(from_caller, to_engine), _relay(from_engine, to_caller))
    except (errors.UserError, OSError) as error:
        log.error("Could not serve %s: %s", name, error)
    finally:
        to_caller.transport.abort()


async def _admit(
    caller: socket.socket, tls: ssl.SSLContext | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """The caller's streams, or an `OSError` if it is not who it must be."""
    if tls is None:
        _, user, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            raise PermissionError("it belongs to another user")
        return await asyncio.open_connection(sock=caller, limit=_CHUNK_BYTES)
    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A coordinator whose host vanished sends no goodbye. Notice within minutes, and free its engine.
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK_BYTES)
    transport, protocol = await loop.connect_accepted_socket(
        lambda: asyncio.StreamReaderProtocol(reader), caller, ssl=tls, ssl_handshake_timeout=_HANDSHAKE_SECONDS
    )
    return reader, asyncio.StreamWriter(transport, protocol, reader, loop)  # type: ignore[arg-type]


async def _relay(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    """Copies until either side ends. Closing the target then ends the opposite direction too."""
    try:
        with contextlib.suppress(OSError):
            while chunk := await source.read(_CHUNK_BYTES):
                target.write(chunk)
                await target.drain()
    finally:
        target.transport.abort()
