"""The coordinator's end of the link to one site."""

import concurrent.futures
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import grpc

from program.runtimes.workers import addresses, links, messages, tls
from program.runtimes.workers.messages import Message, Traffic
from program_logic import errors

log = logging.getLogger("fedlight")

Request = tuple[Mapping[str, Any], Sequence[Any]]  # Fields and tensors.

_ARRIVAL_SECONDS = 10  # How long one attempt waits for a site that dials in.


class SiteRefused(errors.SiteError):
    """A site will not do what it was asked.

    Attributes:
      rule: The rule that forbids it.
    """

    def __init__(self, site: str, rule: str, message: str) -> None:
        super().__init__(f"site {site} refused, by its rule {rule}: {message}.")
        self.rule = rule


class Listener:
    """Takes the links of the sites that dial in. Raises `OSError` if `address` cannot be listened on."""

    def __init__(self, address: str, sites: Collection[str], credentials: tls.Credentials) -> None:
        credentials.check_both_directions("listen")
        self._credentials, self._names = credentials, {tls.host_name(site): site for site in sites}
        self._arrived: dict[str, queue.SimpleQueue] = {site: queue.SimpleQueue() for site in sites}
        self._newest: dict[str, links.Link] = {}
        self._server = links.server(self._accept, most_links=2 * len(sites) + 8)
        self.address = links.listen(self._server, address, credentials)
        self._server.start()

    def take(self, site: str) -> tuple[links.Link, tls.Holder]:
        """The link that `site` has opened, or opens within a few seconds."""
        try:
            while (arrival := self._arrived[site].get(timeout=_ARRIVAL_SECONDS))[0].ended.done():
                pass
        except queue.Empty:
            raise errors.SiteDown(f"site {site} has not dialled in to {self.address}") from None
        return arrival

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def _accept(self, link: links.Link, call: grpc.ServicerContext) -> None:
        holder = tls.caller_of(call)
        site = next((self._names[name] for name in holder.host_names if name in self._names), None)
        if site is None or holder.role != tls.SITE:
            call.abort(grpc.StatusCode.PERMISSION_DENIED, "its run does not have this site dial in")
        try:
            self._credentials.check(holder)
        except errors.UserError as error:
            log.warning("Site %s is not admitted: %s.", site, error)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, f"it does not admit this site, since {error}")
        if site in self._newest:  # The site has given that one up, or was restarted.
            self._newest[site].close()
        self._newest[site] = link
        self._arrived[site].put((link, holder))


def call_site(site: str, address: str, credentials: tls.Credentials | None) -> tuple[links.Link, tls.Holder | None]:
    """A link to a site that listens. Raises `SiteDown`, or `SiteError` if its certificate will not do."""
    if address.startswith(addresses.UNIX):
        return links.dial(address), None
    assert credentials
    try:
        holder = links.identify(address, credentials)
        if holder.role != tls.SITE or tls.host_name(site) not in holder.host_names:
            raise tls.Untrusted("its certificate is another party's")
    except OSError as error:
        cause = "did not answer" if isinstance(error, TimeoutError) else "is down or out of reach"
        raise errors.SiteDown(f"site {site} at {address} {cause} ({error.strerror or error})") from None
    except tls.Untrusted as error:
        raise errors.SiteError(
            f"the worker at {address} has no valid certificate for site {site}: {error}. Check `workers`, and"
            " `tls_dir` at both ends."
        ) from None
    return links.dial(address, (credentials, holder)), holder


class RemoteSite:
    """Asks one site, and turns its refusals and failures into errors that name it.

    Attributes:
      prepared: The numbers of the computations that the site has built for the present link.
      terms: Its answer to the latest hello, with the rules that a run must know of.
    """

    def __init__(
        self, name: str, place: str, open_link: Callable[[], tuple[links.Link, Any]], hello: Mapping[str, Any]
    ) -> None:
        self.name, self.traffic = name, Traffic()
        self.prepared: set[int] = set()
        self.terms = Message({})
        self._title, self._open_link = f"site {name}{place}", open_link
        self._hello = {"version": messages.VERSION, "protocol": messages.PROTOCOL, "site": name, "since": 0, **hello}
        self._link: links.Link | None = None
        self._numbers, self._awaited = itertools.count(), -1
        self._connecting: concurrent.futures.Future[None] | None = None
        self._greeted = False

    @property
    def connected(self) -> bool:
        return self._greeted and self._link is not None and not self._link.ended.done()

    @property
    def min_sites(self) -> int:
        """The fewest sites in a sum that its policy allows."""
        return least if isinstance(least := self.terms.fields.get("min_sites"), int) else 1

    def connect(self, after_seconds: float = 0) -> concurrent.futures.Future[None]:
        """Makes a new link in the background, unless that is under way. The future has any `SiteError`."""
        if self._connecting is None or self._connecting.done():
            self._connecting = concurrent.futures.Future()
            threading.Thread(target=self._connect, args=[self._connecting, after_seconds], daemon=True).start()
        return self._connecting

    def send(self, fields: Mapping[str, Any], tensors: Sequence[Any] = ()) -> None:
        """Sends a request. The answer to an earlier one is no longer awaited."""
        assert self._link
        self._awaited = next(self._numbers)
        content = messages.encode({**fields, "id": self._awaited}, tensors)
        self.traffic = self.traffic._replace(sent=self.traffic.sent + len(content))
        self._link.send(content)

    def receive(self, seconds: float) -> Message | None:
        """The answer, if it comes in time. Raises `SiteRefused`, `SiteDown`, `DataError` or `SiteError`."""
        assert self._link
        try:
            if (content := self._link.receive(seconds)) is None:
                return None
            answer = messages.decode(content)
        except links.Closed as closed:
            raise self._explain(closed) from None
        except messages.Malformed as error:
            raise errors.SiteError(f"{self._title} sent a faulty answer: {error}.") from None
        if answer.fields.get("id") not in (self._awaited, None):
            return None
        sent, received, round_trips = self.traffic
        self.traffic = Traffic(sent, received + len(content), round_trips + 1)
        message = messages.printable(answer.fields.get("message"))
        if "refused" in answer.fields:
            raise SiteRefused(self.name, messages.printable(answer.fields["refused"], 40), message.rstrip("."))
        if answer.fields.get("failed") == "engine":
            raise self.give_up("lost its engine, which crashed or ran out of memory")
        if "failed" in answer.fields:
            kind = errors.DataError if answer.fields["failed"] == "data" else errors.SiteError
            raise kind(message if f"site {self.name}" in message else f"site {self.name}: {message}")
        return answer

    def give_up(self, cause: str) -> errors.SiteDown:
        """Ends the link, and with it the site's engine. Returns the error to raise."""
        self.close()
        return errors.SiteDown(f"{self._title} {cause}")

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _connect(self, done: concurrent.futures.Future[None], after_seconds: float) -> None:
        time.sleep(after_seconds)
        try:
            self._greeted = False
            self._link, holder = self._open_link()
            self.send({"request": "hello", **self._hello})
            if (answer := self.receive(links.SILENT_SECONDS + 4)) is None:
                raise self.give_up("did not answer")
            if not self._hello["since"]:  # By the site's clock. A later link cannot know the files' first contents.
                self._hello["since"] = answer.fields.get("now")
                if holder:
                    holder.warn_of_expiry(f"site {self.name}'s")
            self.terms, self.prepared, self._greeted = answer, set(), True
            done.set_result(None)
        except Exception as error:
            self.close()
            done.set_exception(error)

    def _explain(self, closed: links.Closed) -> errors.SiteError:
        if closed.status == grpc.StatusCode.UNIMPLEMENTED:
            return errors.SiteError(f"{self._title} runs fedlight 0.1.0. Upgrade its worker.")
        if closed.status == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in closed.details:
            return SiteRefused(self.name, "max_weights", "the request is too large")
        if "ping timeout" in closed.details.lower() or "keepalive" in closed.details.lower():
            return self.give_up(f"did not answer for {links.SILENT_SECONDS} s: it is frozen or cut off")
        refused = (
            "" if self._greeted or not isinstance(closed.status, grpc.StatusCode) else ", or refused this coordinator"
        )
        return self.give_up(f"is down or out of reach{refused}")
