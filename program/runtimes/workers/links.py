"""The link between a coordinator and a site: one gRPC stream of messages, whichever of them dialled."""

import base64
import concurrent.futures
import contextlib
import http.client
import queue
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator

import grpc

from program.runtimes.workers import addresses, messages, tls
from program_logic import errors

SERVICE, METHOD = "fedlight.Link", "Exchange"
SILENT_SECONDS = 8  # With the pause between pings, a peer that froze or vanished is given up after 11 s.
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    # gRPC's own threads answer pings, so a busy peer is not taken for a frozen one.
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 1000 * SILENT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * SILENT_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    # With the default window, a model would cross a long link in several round trips.
    ("grpc.http2.lookahead_bytes", 2**24),
)


class Closed(ConnectionError):
    """The link has ended. Where this end dialled, `status` and `details` are gRPC's."""

    def __init__(self, status: grpc.StatusCode | None = None, details: str = "") -> None:
        super().__init__(details)
        self.status, self.details = status, details


class Link:
    """Sends and receives whole messages. `send` never blocks.

    Attributes:
      ended: Done, with a `Closed` as its result, once nothing more can arrive.
    """

    def __init__(self) -> None:
        self.ended: concurrent.futures.Future[Closed] = concurrent.futures.Future()
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._incoming: queue.Queue[bytes] = queue.Queue(maxsize=2)  # A peer cannot fill this end's memory.

    def send(self, message: bytes) -> None:
        self._outgoing.put(message)

    def receive(self, seconds: float | None = None) -> bytes | None:
        """The next message, or None if none came in time. Raises `Closed` once there will be none."""
        try:
            message = self._incoming.get(not self.ended.done(), seconds)
        except queue.Empty:
            message = b""
        if not message and self.ended.done():
            raise self.ended.result()
        return message or None

    def close(self, cause: Closed | None = None) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.ended.set_result(cause or Closed())
        self._outgoing.put(None)
        with contextlib.suppress(queue.Full):
            self._incoming.put_nowait(b"")  # Wakes a `receive`.

    def outgoing(self) -> Iterator[bytes]:
        """For gRPC to send."""
        return iter(self._outgoing.get, None)

    def listen_to(self, incoming: Iterator[bytes]) -> None:
        """Takes gRPC's stream of messages, in a thread of its own."""
        threading.Thread(target=self._pump, args=[incoming], name="link", daemon=True).start()

    def _pump(self, incoming: Iterator[bytes]) -> None:
        try:
            for message in incoming:
                while not self.ended.done():
                    with contextlib.suppress(queue.Full):
                        self._incoming.put(message or b"?", timeout=1)  # An empty one is malformed, not the end.
                        break
        except grpc.RpcError as error:
            self.close(Closed(error.code(), error.details() or "") if isinstance(error, grpc.Call) else None)
        finally:
            self.close()


def identify(address: str, credentials: tls.Credentials, proxy: str | None = None) -> tls.Holder:
    """Who serves at `HOST:PORT`. Raises `OSError` if nobody does, and `tls.Untrusted`."""
    host, port = addresses.host_and_port(address)
    if not proxy:
        with socket.create_connection((host, port), SILENT_SECONDS) as connection:
            return credentials.handshake(connection)
    url = urllib.parse.urlsplit(proxy)
    login = base64.b64encode(urllib.parse.unquote(f"{url.username}:{url.password}").encode()).decode()
    with contextlib.closing(http.client.HTTPConnection(url.hostname or "", url.port, SILENT_SECONDS)) as tunnel:
        tunnel.set_tunnel(host, port, {"Proxy-Authorization": f"Basic {login}"} if url.username else {})
        try:
            tunnel.connect()
        except http.client.HTTPException:
            raise ConnectionError("the proxy does not speak HTTP") from None
        return credentials.handshake(tunnel.sock)


def proxy_for(address: str) -> str | None:
    """The proxy's URL that HTTPS_PROXY and NO_PROXY give for `HOST:PORT`, if any."""
    proxy = urllib.request.getproxies().get("https")
    if not proxy or urllib.request.proxy_bypass(address):
        return None
    url = urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if url.scheme != "http" or not url.hostname:
        raise errors.UserError("HTTPS_PROXY must be http://HOST:PORT. The tunnel through it is TLS from end to end.")
    return f"http://{url.netloc}{'' if url.port else ':80'}"


def dial(
    address: str,
    secure: tuple[tls.Credentials, tls.Holder] | None = None,
    proxy: str | None = None,
    most_bytes: int = messages.MOST_BYTES,
) -> Link:
    """Opens a link. A failure to connect shows when it is read.

    Args:
      address: `HOST:PORT` or `unix:PATH`.
      secure: This end's credentials, and the holder that `identify` found. None for a Unix socket.
      proxy: From `proxy_for`.
      most_bytes: The largest message that this end takes.
    """
    options: list[tuple[str, int | str]] = [
        *_OPTIONS,
        ("grpc.max_receive_message_length", most_bytes),
        ("grpc.use_local_subchannel_pool", 1),  # Or a new link would wait out an earlier one's back-off.
        ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
    ]
    if secure:
        options.append(("grpc.ssl_target_name_override", secure[1].narrowest_name))
        channel = grpc.secure_channel(f"dns:///{address}", secure[0].for_calling(), options)
    else:
        channel = grpc.insecure_channel(address, [*options, ("grpc.default_authority", "localhost")])
    link = Link()
    link.ended.add_done_callback(lambda _: channel.close())
    exchange: Callable[..., Iterator[bytes]] = channel.stream_stream(f"/{SERVICE}/{METHOD}")
    link.listen_to(exchange(link.outgoing()))
    return link


def server(
    accept: Callable[[Link, grpc.ServicerContext], None], most_links: int, most_bytes: int = messages.MOST_BYTES
) -> grpc.Server:
    """A server without ports yet. `accept` gets each new link, and must return at once or abort the call."""

    def exchange(incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        link = Link()
        accept(link, call)
        if call.add_callback(link.close):
            link.listen_to(incoming)
            yield from link.outgoing()
        link.close()

    handler = grpc.method_handlers_generic_handler(SERVICE, {METHOD: grpc.stream_stream_rpc_method_handler(exchange)})
    options = [*_OPTIONS, ("grpc.max_receive_message_length", most_bytes), ("grpc.so_reuseport", 0)]
    threads = concurrent.futures.ThreadPoolExecutor(most_links, "link")
    return grpc.server(threads, [handler], options=options, maximum_concurrent_rpcs=most_links)


def listen(on: grpc.Server, address: str, credentials: tls.Credentials) -> str:
    """Adds a port with mutual TLS, and returns `address` with the port that was taken. Raises `OSError`."""
    host, port = addresses.host_and_port(address)
    # gRPC does not say why it cannot bind, so a plain socket tries first.
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    return f"{address.rpartition(':')[0]}:{on.add_secure_port(address, credentials.for_serving())}"
