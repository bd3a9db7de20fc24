"""The HTTP API's handlers, with authentication and the rate limit per account.

All that can be checked from a request's head is checked before its body is read.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from typing import Annotated, Literal

from eth_account.signers.local import LocalAccount
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import Field, TypeAdapter, ValidationError
from starlette.exceptions import HTTPException

from coordinator.errors import CoordinatorError, RequestRejectedError
from coordinator.http.model_response import ModelResponse
from coordinator.http.preflight import PreflightResources
from coordinator.http.rate_limit import TokenBucket
from coordinator.http.upload_collector import UploadCollector
from coordinator.http.upload_stream import discard_body, receive_update
from coordinator.storage.store import Store
from coordinator.trial.service import TrialService
from fl_common import http_schema
from fl_common.http_schema import Announcement, RoundNumber, ServerInfo, TrialStatus
from fl_core.updates.weights import WeightLayout
from fl_ledger.eip712 import AccessMessage, ReceiptMessage, SigningDomain, UploadMessage
from fl_ledger.providers.node import ZERO_ADDRESS

log = logging.getLogger(__name__)

ACCESS_TOKEN_TTL_SECONDS = 600
MAX_REPORT_CHARACTERS = 200
REQUESTS_PER_SECOND = 10
REQUEST_BURST = 100
_FAILED_LOOKUP_DELAY_SECONDS = 0.2
_TRIAL_POLL_SECONDS = 0.1
_SIGNER_CACHE_SIZE = 4096
MAX_PENDING_LOOKUPS = 64
MAX_PENDING_LOOKUPS_PER_SOURCE = 16
# After such a response, a further request has to pass the connection limiter again.
_CLOSE_CONNECTION = {"Connection": "close"}

_ReportValue = Annotated[float, Field(ge=0, le=1e12, strict=True)]
_REPORT_ADAPTER = TypeAdapter(dict[Literal["samples", "loss"], _ReportValue])


def _parse_hex_header(request: Request, name: str, byte_count: int) -> bytes:
    try:
        value = bytes.fromhex(request.headers.get(name, ""))
    except ValueError:
        value = b""
    if len(value) != byte_count:
        raise RequestRejectedError(
            400, "bad-request", f"{name} must be {byte_count} bytes in hexadecimal"
        )
    return value


def _parse_report_header(request: Request, asks: tuple[str, ...]) -> str:
    text = request.headers.get(http_schema.REPORT_HEADER, "{}")
    if len(text) <= MAX_REPORT_CHARACTERS:
        with suppress(ValidationError):
            if _REPORT_ADAPTER.validate_json(text).keys() == set(asks):
                return text
    raise RequestRejectedError(
        400, "bad-report", f"the report must be a JSON object of {list(asks)}"
    )


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class CoordinatorApi:
    """Its `app` is the ASGI application."""

    def __init__(
        self,
        collector: UploadCollector,
        store: Store,
        layout: WeightLayout,
        domain: SigningDomain,
        account: LocalAccount,
        preflight: PreflightResources,
        trials: TrialService | None = None,
    ) -> None:
        self._preflight = preflight
        self._trials = trials
        self._collector = collector
        self._store = store
        self._layout = layout
        self._domain = domain
        # A client's requests of the same second carry the same signature.
        self._recover_access_signer = lru_cache(_SIGNER_CACHE_SIZE)(domain.recover_signer)
        self._account = account
        self._state_changed = asyncio.Event()
        self._rate_limits: defaultdict[str, TokenBucket] = defaultdict(
            lambda: TokenBucket(REQUESTS_PER_SECOND, REQUEST_BURST)
        )
        self._lookup_sources: list[str] = []
        self._lookup_lock = asyncio.Lock()
        self._uploading: set[str] = set()

        self.app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=self._manage_lifespan)
        self.app.get("/v1/federation")(self._get_server_info)
        self.app.get("/v1/trial/model")(self._get_preflight_model)
        self.app.get("/v1/trial/reference")(self._get_preflight_reference)
        self.app.put("/v1/trial/update", status_code=204)(self._discard_preflight_update)
        if trials:
            self.app.get("/v1/trial/verdict")(self._poll_trial)
            self.app.put("/v1/trial/verdict", status_code=204)(self._upload_trial_update)
        self.app.get("/v1/presence", status_code=204)(self._hold_heartbeat)
        self.app.delete("/v1/presence", status_code=204)(self._mark_exited)
        self.app.get("/v1/round")(self._poll_round)
        self.app.get("/v1/rounds/{number}/model")(self._get_model)
        self.app.put("/v1/rounds/{number}/update")(self._upload_update)
        self.app.delete("/v1/rounds/{number}/update", status_code=204)(self._decline_round)
        for error_class in (
            RequestRejectedError,
            RequestValidationError,
            HTTPException,
            CoordinatorError,
            OSError,
        ):
            self.app.exception_handler(error_class)(self._handle_error)

    @asynccontextmanager
    async def _manage_lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()

        def wake_from_any_thread() -> None:
            loop.call_soon_threadsafe(self._wake_long_polls)

        self._collector.on_change = wake_from_any_thread
        yield
        self._collector.on_change = lambda: None

    def _wake_long_polls(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    async def _handle_error(self, _request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, RequestValidationError):
            error = RequestRejectedError(400, "bad-request", "the round must be a number")
        elif isinstance(error, HTTPException):
            error = RequestRejectedError(404, "no-route", "the coordinator knows no such request")
        elif not isinstance(error, RequestRejectedError):
            log.error("cannot store an update: %s", error, extra={"event": "store_failed"})
            error = RequestRejectedError(
                503, "storage", "the coordinator cannot store the update; retry later"
            )
        return JSONResponse(error.to_json(), error.status, _CLOSE_CONNECTION)

    def _authenticate_member(self, request: Request) -> tuple[int, str]:
        """Return the signer's member id and address, after applying the rate limit."""
        address = self._recover_signer(request)
        client = self._collector.get_member_id(address)
        self._admit_request(request, address)
        return client, address

    def _admit_request(self, request: Request, address: str) -> None:
        if not self._rate_limits[address].try_acquire():
            raise RequestRejectedError(
                429, "flood", f"the rate limit is {REQUESTS_PER_SECOND} requests per second"
            )
        request.state.connection.mark_authenticated(address)

    def _recover_signer(self, request: Request) -> str:
        try:
            scheme, timestamp, signature = request.headers.get("Authorization", "").split()
            access, signature_bytes = AccessMessage(int(timestamp)), bytes.fromhex(signature)
        except ValueError:
            scheme = ""
        if scheme != http_schema.ACCESS_SCHEME:
            raise RequestRejectedError(
                401, "unsigned", "the request lacks a signed Authorization header"
            )
        if abs(access.time - int(time.time())) > ACCESS_TOKEN_TTL_SECONDS:
            raise RequestRejectedError(
                401, "expired", "the client's clock is over ten minutes off; set it"
            )
        return self._recover_access_signer(access, signature_bytes) or ZERO_ADDRESS

    async def _authenticate_candidate(self, request: Request) -> str:
        """Return the signer's address, if it is a member or eligible to join."""
        address = self._recover_signer(request)
        if not self._collector.is_member(address):
            await self._check_eligibility(address, request.state.connection.source)
        self._admit_request(request, address)
        return address

    async def _check_eligibility(self, address: str, source: str) -> None:
        sources = self._lookup_sources
        if (
            len(sources) >= MAX_PENDING_LOOKUPS
            or sources.count(source) >= MAX_PENDING_LOOKUPS_PER_SOURCE
        ):
            raise RequestRejectedError(429, "flood", "too many accounts wait to be looked up")
        sources.append(source)
        try:
            async with self._lookup_lock:  # Unknown accounts must not exhaust the node's quota.
                if await asyncio.to_thread(self._preflight.is_authorised, address):
                    return
                await asyncio.sleep(_FAILED_LOOKUP_DELAY_SECONDS)
        finally:
            sources.remove(source)
        raise RequestRejectedError(403, "not-invited", "the signer could not join this federation")

    async def _get_preflight_model(self, request: Request) -> FileResponse:
        await self._authenticate_candidate(request)
        return FileResponse(self._store.get_model_path(self._preflight.model_hash))

    async def _get_preflight_reference(self, request: Request) -> Response:
        await self._authenticate_candidate(request)
        return Response(self._preflight.reference)

    async def _discard_preflight_update(self, request: Request) -> None:
        """Let a candidate test that proxies pass a body of an update's size, and time it."""
        with self._lock_upload(await self._authenticate_candidate(request)):
            timeout_seconds = self._collector.deadline_seconds or math.inf
            await discard_body(request, self._layout.max_update_bytes, timeout_seconds)

    async def _poll_trial(self, request: Request) -> TrialStatus:
        assert self._trials is not None
        address = await self._authenticate_candidate(request)
        key = address, _parse_hex_header(request, http_schema.HASH_HEADER, 32).hex()
        deadline = time.monotonic() + http_schema.LONG_POLL_SECONDS
        while True:
            status = self._trials.get_status(key)
            is_over = time.monotonic() >= deadline or await request.is_disconnected()
            if status.state != "waiting" or is_over:
                return status
            await asyncio.sleep(_TRIAL_POLL_SECONDS)

    async def _upload_trial_update(self, request: Request) -> None:
        assert self._trials is not None
        trials, address = self._trials, await self._authenticate_candidate(request)
        upload, _ = self._parse_signed_upload(
            request, address, http_schema.TRIAL_ROUND, self._preflight.model_hash, trials.asks
        )
        digest, seconds = upload.update_hash, self._collector.deadline_seconds or math.inf
        key = address, digest.hex()
        with self._lock_upload(address):
            if trials.get_status(key).state != "open":  # A retry, or the queue is full.
                await discard_body(request, self._layout.max_update_bytes, seconds)
                return
            with trials.track_upload(address):
                async with receive_update(request, trials, self._layout, digest, seconds) as file:
                    trials.submit_update(key, file, upload.report)

    async def _get_server_info(self, response: Response) -> ServerInfo:
        response.headers.update(_CLOSE_CONNECTION)
        domain = self._domain
        return ServerInfo(
            chain_id=domain.chain_id,
            contract=domain.contract,
            last_round=self._collector.last_round,
            deadline_seconds=self._collector.deadline_seconds,
        )

    @contextmanager
    def _watch_connection(self, request: Request, client: int) -> Iterator[asyncio.Future[None]]:
        """Yield a future that completes if the peer disconnects, and record the outcome."""
        disconnected = asyncio.ensure_future(_wait_for_disconnect(request))
        with self._collector.track_request(client):
            try:
                yield disconnected
            finally:
                self._collector.set_connected(client, not disconnected.done())
                disconnected.cancel()

    async def _hold_heartbeat(self, request: Request) -> None:
        client, _ = self._authenticate_member(request)
        with self._watch_connection(request, client) as disconnected:
            if not request.state.connection.has_spare_capacity():  # Uploads have priority.
                raise RequestRejectedError(
                    429, "flood", "too many connections are open for a heartbeat"
                )
            await asyncio.wait([disconnected], timeout=http_schema.LONG_POLL_SECONDS)

    async def _mark_exited(self, request: Request) -> None:
        self._collector.mark_exited(self._authenticate_member(request)[0])

    async def _poll_round(self, request: Request) -> Announcement:
        client, address = self._authenticate_member(request)
        deadline = time.monotonic() + http_schema.LONG_POLL_SECONDS
        with (
            self._watch_connection(request, client) as disconnected,
            self._collector.track_poll(client),
        ):
            while True:
                self._collector.get_member_id(address)  # A banned client is rejected at once.
                announcement = self._collector.get_announcement(client)
                seconds_left = deadline - time.monotonic()
                if announcement.state != "waiting" or seconds_left <= 0 or disconnected.done():
                    return announcement
                state_changed = asyncio.ensure_future(self._state_changed.wait())
                futures = (state_changed, disconnected)
                await asyncio.wait(
                    futures, timeout=seconds_left, return_when=asyncio.FIRST_COMPLETED
                )
                state_changed.cancel()

    async def _get_model(self, number: RoundNumber, request: Request) -> ModelResponse:
        self._authenticate_member(request)
        return ModelResponse(self._collector, number, request.state.connection)

    async def _decline_round(self, number: RoundNumber, request: Request) -> None:
        self._collector.stop_awaiting_client(self._authenticate_member(request)[0], number)

    async def _upload_update(self, number: RoundNumber, request: Request) -> dict[str, str]:
        client, address = self._authenticate_member(request)
        update_hash = _parse_hex_header(request, http_schema.HASH_HEADER, 32)
        try:
            open_round = self._collector.get_open_round(number)
        except RequestRejectedError:  # The receipt may have been lost, and the round has ended.
            base_model = await asyncio.to_thread(
                self._store.find_settled_base_model, number, client, update_hash
            )
            if base_model is None:
                raise
            return self._sign_receipt(ReceiptMessage(number, address, base_model, update_hash))
        upload, signature = self._parse_signed_upload(
            request, address, number, open_round.model_hash, open_round.asks
        )
        with self._lock_upload(address), self._collector.track_request(client):
            if self._collector.should_accept_upload(client, upload):
                await self._store_upload(request, client, upload, signature)
        return self._sign_receipt(
            ReceiptMessage(number, address, open_round.model_hash, update_hash)
        )

    def _parse_signed_upload(
        self, request: Request, address: str, number: int, model_hash: bytes, asks: tuple[str, ...]
    ) -> tuple[UploadMessage, bytes]:
        """Return the upload in the headers and its signature, if `address` has signed it."""
        update_hash = _parse_hex_header(request, http_schema.HASH_HEADER, 32)
        signature = _parse_hex_header(request, http_schema.SIGNATURE_HEADER, 65)
        upload = UploadMessage(number, model_hash, update_hash, _parse_report_header(request, asks))
        if self._domain.recover_signer(upload, signature) != address:
            raise RequestRejectedError(401, "bad-signature", "the client did not sign this upload")
        return upload, signature

    async def _store_upload(
        self, request: Request, client: int, upload: UploadMessage, signature: bytes
    ) -> None:
        digest, seconds = upload.update_hash, self._collector.get_seconds_left()
        async with receive_update(request, self._store, self._layout, digest, seconds) as file:
            await asyncio.to_thread(self._collector.add_upload, client, upload, signature, file)

    def _sign_receipt(self, receipt: ReceiptMessage) -> dict[str, str]:
        return {"signature": self._domain.sign(self._account, receipt).hex()}

    @contextmanager
    def _lock_upload(self, address: str) -> Iterator[None]:
        if address in self._uploading:
            raise RequestRejectedError(429, "busy", "another upload from this client is under way")
        self._uploading.add(address)
        try:
            yield
        finally:
            self._uploading.discard(address)
