"""The client of the coordinator's HTTP API, with retries, timeouts and untrusted responses."""

import logging
import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import httpx
from eth_account.signers.local import LocalAccount
from pydantic_core import from_json

from fl_common import http_schema
from fl_common.http_policy import RETRYABLE_STATUSES, parse_http_url
from fl_common.http_schema import Announcement, ServerInfo, TrialStatus
from fl_common.loopback import is_loopback
from fl_ledger.contract.federation import Federation
from fl_ledger.eip712 import AccessMessage, SigningDomain, UploadMessage
from fl_ledger.errors import TransientError
from fl_node.errors import (
    ClientError,
    CoordinatorRejectedError,
    RunEndedError,
    UnexpectedResponseError,
)
from fl_node.heartbeat import send_heartbeats
from fl_node.tls_pinning import PIN_MISMATCH_MESSAGE, create_pinned_context
from fl_node.transport import MAX_RESPONSE_BYTES, CoordinatorRequest, CoordinatorTransport

log = logging.getLogger(__name__)

FIRST_CONTACT_TIMEOUT_SECONDS = 60
OUTAGE_TIMEOUT_SECONDS = 600

_NOTICE_TIMEOUT_SECONDS = 5.0
RETRY_DELAY_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 2.0
# The error code and message for each text that marks a permanent TLS failure.
_TLS_ERRORS = {
    PIN_MISMATCH_MESSAGE: (
        "certificate-mismatch",
        "{} shows another certificate than the invitation's, so nothing was sent to it;"
        " ask the sponsor whether the invitation is current",
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "untrusted-certificate",
        "the certificate of {} is not trusted; pass `ca_cert=`,"
        " or ask the sponsor for an invitation with its fingerprint",
    ),
    "WRONG_VERSION_NUMBER": (
        "tls-not-served",
        "{} does not speak TLS; ask the sponsor to run `fedchain coordinator --tls`",
    ),
}


def _sanitise(text: object) -> str:
    return "".join(filter(str.isprintable, str(text)[:300]))


def parse_url(url: str) -> httpx.URL:
    """Return the coordinator's `url`. Raise `ClientError` if it is invalid or insecure."""
    if "@" in url:  # httpx would send the login instead of the client's signature.
        raise ClientError(
            "the coordinator's URL holds a login, but clients prove who they are with their keys;"
            " pass `coordinator_url=` as https://host:port",
            code="url-has-credentials",
        )
    if (parsed := parse_http_url(url)) is None:
        raise ClientError(
            f"{url!r} is not a URL; pass `coordinator_url=` as https://host:port",
            code="invalid-url",
        )
    if parsed.scheme == "http" and not is_loopback(parsed.host):
        raise ClientError(
            f"{url} would carry updates in the clear; use https://", code="tls-required"
        )
    return parsed


class CoordinatorClient:
    """Requests retry until a timeout, and raise `ClientError` or one of its subclasses.

    `wait_seconds` replaces both `FIRST_CONTACT_TIMEOUT_SECONDS` and `OUTAGE_TIMEOUT_SECONDS`. The
    server's certificate must have the `fingerprint`, if there is one. Otherwise it must be issued
    by `ca_certificate`, or by one of the system's authorities.
    """

    def __init__(
        self,
        url: str,
        federation: Federation,
        account: LocalAccount,
        wait_seconds: float | None = None,
        ca_certificate: Path | None = None,
        fingerprint: str | None = None,
    ) -> None:
        parsed = parse_url(url)
        try:
            # Loading the system's authorities is slow, and plain HTTP has no use for them.
            verify = parsed.scheme == "https" and (
                create_pinned_context(fingerprint)
                if fingerprint
                else ssl.create_default_context(cafile=ca_certificate)
            )
        except ssl.SSLError:
            raise ClientError(
                f"{ca_certificate} is no PEM certificate; check `ca_cert=`",
                code="invalid-certificate",
            ) from None
        self._url = url
        self._federation = federation
        self._domain = SigningDomain(federation)
        self._account = account
        # Requests of the same second would get the same signature.
        self._sign_access = lru_cache(1)(partial(self._domain.sign, account))
        self.outage_seconds = OUTAGE_TIMEOUT_SECONDS if wait_seconds is None else wait_seconds
        self._wait_seconds = FIRST_CONTACT_TIMEOUT_SECONDS if wait_seconds is None else wait_seconds
        self._last_round = http_schema.MAX_ROUND
        self.last_request_seconds = 0.0
        """The duration of the last request's final attempt."""
        self._create_transport = partial(
            CoordinatorTransport, url, verify, self._create_authorization
        )
        self._transport = self._create_transport()

    def close(self) -> None:
        """Close the connection."""
        self._transport.close()

    def connect(self) -> ServerInfo:
        """Wait for the coordinator. Raise `ClientError` if it serves another federation."""
        info = self._fetch_json("/v1/federation", ServerInfo)
        if (info.chain_id, info.contract) != (self._domain.chain_id, self._domain.contract):
            raise ClientError(
                f"{self._url} coordinates {info.contract} on chain {info.chain_id},"
                f" not {self._domain.contract}; check `coordinator_url=`",
                code="wrong-federation",
            )
        return info

    @contextmanager
    def maintain_presence(self) -> Iterator[None]:
        """Send heartbeats during the block, so that no round waits after an exit or a kill."""
        try:
            with send_heartbeats(self._create_transport):
                yield
        finally:
            self._send_notice("/v1/presence")

    def poll(self) -> Announcement:
        """Return the round's state, from a long poll."""
        return self._fetch_json("/v1/round", Announcement)

    def _fetch_json[Body: (ServerInfo, Announcement)](self, path: str, schema: type[Body]) -> Body:
        try:
            body = schema.model_validate_json(self._download(path))
        except ValueError:
            raise UnexpectedResponseError(self._url) from None
        self._last_round, self._wait_seconds = body.last_round, self.outage_seconds
        return body

    def download_model(self, number: int, max_bytes: int) -> bytes:
        """Return the model of round `number`, of at most `max_bytes`."""
        return self._download(f"/v1/rounds/{number}/model", max_bytes)

    def download_preflight_resource(
        self, name: Literal["model", "reference"], max_bytes: int
    ) -> bytes:
        """Return the preflight resource `name`, of at most `max_bytes`."""
        return self._download(f"/v1/trial/{name}", max_bytes)

    def _download(self, path: str, max_bytes: int = MAX_RESPONSE_BYTES) -> bytes:
        return self._send_with_retries(
            CoordinatorRequest("GET", path, max_response_bytes=max_bytes)
        )

    def probe_upload(self, byte_count: int) -> None:
        """Send `byte_count` random bytes for the coordinator to discard. Raise if rejected."""
        try:
            self._send_with_retries(
                CoordinatorRequest("PUT", "/v1/trial/update", body=os.urandom(byte_count))
            )
        except CoordinatorRejectedError as error:
            # The sponsor's release may lack the route. `last_request_seconds` shows a late body.
            if error.code not in ("no-route", "late"):
                raise

    def poll_trial(self, update_hash: bytes) -> TrialStatus:
        """Return the status of the trial of the update with `update_hash`, from a long poll."""
        headers = {http_schema.HASH_HEADER: update_hash.hex()}
        content = self._send_with_retries(CoordinatorRequest("GET", "/v1/trial/verdict", headers))
        try:
            return TrialStatus.model_validate_json(content)
        except ValueError:
            raise UnexpectedResponseError(self._url) from None

    def upload_trial_update(self, upload: UploadMessage, update: bytes) -> None:
        """Send `update` and the signed `upload` for a trial verdict. Raise if rejected."""
        self._send_update("/v1/trial/verdict", upload, update)

    def _send_update(self, path: str, upload: UploadMessage, update: bytes) -> bytes:
        headers = {
            http_schema.HASH_HEADER: upload.update_hash.hex(),
            http_schema.REPORT_HEADER: upload.report,
            http_schema.SIGNATURE_HEADER: self._domain.sign(self._account, upload).hex(),
        }
        return self._send_with_retries(CoordinatorRequest("PUT", path, headers, update))

    def upload_update(self, upload: UploadMessage, update: bytes) -> bytes:
        """Send `update` and the signed `upload`. Return the receipt's signature, or raise."""
        content = self._send_update(f"/v1/rounds/{upload.round}/update", upload, update)
        try:
            # eth_account lifts the recursion limit, so deep nesting would crash `json.loads`.
            return bytes.fromhex(from_json(content)["signature"])
        except (ValueError, LookupError, TypeError):
            raise UnexpectedResponseError(self._url) from None

    def decline_round(self, number: int) -> None:
        """Tell the coordinator not to wait for this client in round `number`."""
        self._send_notice(f"/v1/rounds/{number}/update")

    def _send_notice(self, path: str) -> None:
        """Send a best-effort DELETE: one attempt, with a short timeout."""
        with suppress(httpx.TransportError, ClientError):
            self._transport.send_request(
                CoordinatorRequest("DELETE", path), _NOTICE_TIMEOUT_SECONDS
            )

    def _send_with_retries(self, request: CoordinatorRequest) -> bytes:
        """Retry with exponential backoff, and return the body of a successful response."""
        deadline, delay = None, RETRY_DELAY_SECONDS
        while True:
            try:
                start_time = time.perf_counter()
                status, content = self._transport.send_request(request)
                if status not in RETRYABLE_STATUSES:
                    self.last_request_seconds = time.perf_counter() - start_time
                    break
                cause = f"HTTP {status}"
            except httpx.TransportError as error:
                cause = re.sub(r"^\[Errno -?\d+\] ", "", _sanitise(error)) or type(error).__name__
            self._raise_if_permanent(cause)
            if deadline is None:
                deadline = time.monotonic() + self._wait_seconds
                if self._wait_seconds:
                    log.info(
                        "waiting up to %d s for %s (%s)",
                        self._wait_seconds,
                        self._url,
                        cause,
                        extra={"event": "waiting_for_coordinator"},
                    )
            if time.monotonic() >= deadline:
                raise ClientError(
                    f"the coordinator at {self._url} does not answer ({cause});"
                    " check `coordinator_url=`, and that `fedchain coordinator` is running",
                    code="coordinator-unreachable",
                )
            time.sleep(delay)
            delay = min(2 * delay, MAX_RETRY_DELAY_SECONDS)
        if status < 300:
            return content
        try:
            rejection = from_json(content)
            code, message = _sanitise(rejection["error"]), _sanitise(rejection["message"])
        except (ValueError, LookupError, TypeError):
            raise UnexpectedResponseError(self._url, status, request.body) from None
        raise CoordinatorRejectedError(code, message)

    def _raise_if_permanent(self, cause: str) -> None:
        for marker, (code, message) in _TLS_ERRORS.items():
            if marker in cause:
                raise ClientError(message.format(self._url), code)
        if self._has_run_ended():
            raise RunEndedError(
                "the run has ended; `fedchain status` shows what you can claim", code="run-ended"
            )

    def _has_run_ended(self) -> bool:
        federation = self._federation
        try:
            return (
                federation.get_state().round >= self._last_round
                or not federation.has_time_for_round(0)
            )
        except TransientError:  # The node's outage must not abort an upload in progress.
            return False

    def _create_authorization(self) -> str:
        access = AccessMessage(int(time.time()))
        return f"{http_schema.ACCESS_SCHEME} {access.time} {self._sign_access(access).hex()}"
