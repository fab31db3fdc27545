"""How a site gets its links: it listens for coordinators, or dials out to one. No TensorFlow."""

import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Iterator

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from program.runtimes.workers import addresses, links, messages, tls
from program.site import audit_log
from program.site.session import Session, Site
from program_logic import errors

log = logging.getLogger("fedlight")

_MOST_LINKS = 16
_REDIAL_SECONDS = 2
_OVERHEAD_BYTES = 64 * 2**20  # A request's job, or its paths.


@contextlib.contextmanager
def listening(site: Site, address: str, health_only: bool = False) -> Iterator[str]:
    """Serves links and gRPC's health service at `HOST:PORT` or `unix:PATH`. Gives the address, with the real port."""
    secure = not address.startswith(addresses.UNIX)

    def accept(link: links.Link, call: grpc.ServicerContext) -> None:
        if health_only:
            call.abort(grpc.StatusCode.PERMISSION_DENIED, "this socket serves only the health service")
        session = Session(site, link, tls.caller_of(call) if secure else None)
        threading.Thread(target=session.serve, name="session", daemon=True).start()

    server = links.server(accept, _MOST_LINKS, _most_bytes(site))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.add_generic_rpc_handlers([_OldCoordinators(site, secure)])
    if not secure:
        server.add_insecure_port(address)
    elif site.credentials:
        address = links.listen(server, address, site.credentials)
    else:
        raise ValueError("A network port is never served without TLS.")
    server.start()
    try:
        yield address
    finally:
        server.stop(grace=None).wait()


@contextlib.contextmanager
def dialling(site: Site, address: str) -> Iterator[concurrent.futures.Future[None]]:
    """Keeps a link to the coordinator at `HOST:PORT` whenever it listens. The future has any lasting fault."""
    proxy, stopped = links.proxy_for(address), concurrent.futures.Future[None]()
    with concurrent.futures.ThreadPoolExecutor(1, "dial") as thread:
        try:
            yield thread.submit(_dial_until, stopped, site, address, proxy)
        finally:
            stopped.set_result(None)


def _dial_until(stopped: concurrent.futures.Future[None], site: Site, address: str, proxy: str | None) -> None:
    assert site.credentials
    said = None
    while not stopped.done():
        try:
            coordinator = links.identify(address, site.credentials, proxy)
            if coordinator.role != tls.COORDINATOR:
                raise tls.Untrusted("its certificate is not a coordinator's")
        except (OSError, tls.Untrusted) as error:
            cause = str(getattr(error, "strerror", None) or error)
        else:
            link = links.dial(address, (site.credentials, coordinator), proxy, _most_bytes(site))
            threading.Thread(target=Session(site, link, coordinator).serve, name="session", daemon=True).start()
            concurrent.futures.wait([stopped, link.ended], return_when=concurrent.futures.FIRST_COMPLETED)  # type: ignore[arg-type]
            link.close()
            refused = link.ended.result().status == grpc.StatusCode.PERMISSION_DENIED
            cause = messages.printable(link.ended.result().details) if refused else "the link has ended"
        if cause != said and not stopped.done():
            log.info("Waiting for the coordinator at %s: %s.", address, said := cause)
            site.credentials.check_own()
        concurrent.futures.wait([stopped], _REDIAL_SECONDS)


def _most_bytes(site: Site) -> int:
    """Room for the largest model that is allowed at the start, with its scales."""
    return min(_OVERHEAD_BYTES + 16 * site.policy.current().max_weights, messages.MOST_BYTES)


class _OldCoordinators(grpc.GenericRpcHandler):
    """Records the calls of TFF's executor service, by which fedlight 0.1.0 sent its graphs. None is served."""

    def __init__(self, site: Site, secure: bool) -> None:
        self._site, self._secure = site, secure

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        is_old = handler_call_details.method.startswith("/tensorflow_federated.")
        return grpc.unary_unary_rpc_method_handler(self._refuse) if is_old else None

    def _refuse(self, _: object, call: grpc.ServicerContext) -> None:
        holder = tls.caller_of(call) if self._secure else None
        caller = f"{holder.name} {holder.fingerprint}" if holder else "local"
        log.warning("Refused by the rule version: %s sends graphs, as fedlight 0.1.0 did. It must be upgraded.", caller)
        with contextlib.suppress(OSError, errors.UserError):
            audit_log.append(self._site.audit_log, audit_log.Entry(caller, decision="refused", rule="version"))
        # Such a coordinator shows only text between these marks.
        message = "a site's worker takes jobs and not graphs: upgrade fedlight at the coordinator."
        call.abort(grpc.StatusCode.UNIMPLEMENTED, f"{errors.FAULT_START}{message}{errors.FAULT_END}")
