"""Raw HTTP requests to a test's own coordinator, which `CoordinatorClient` would not send."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from http.client import HTTPResponse

from eth_account.signers.local import LocalAccount

from fl_common import http_schema
from fl_core.updates.weights import hash_content
from fl_ledger.eip712 import AccessMessage, SigningDomain, UploadMessage
from tests.support.network import TIMEOUT_SECONDS


def connect(port: int, request: bytes = b"") -> socket.socket:
    peer = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
    peer.sendall(request)
    return peer


def read_response(peer: socket.socket) -> tuple[int, str | None]:
    """Return the status and the error code."""
    with HTTPResponse(peer) as response:
        response.begin()
        body = response.read()
        return response.status, json.loads(body)["error"] if response.status >= 400 else None


def send_request(port: int, request: bytes) -> tuple[int, str | None]:
    with connect(port, request) as peer:
        return read_response(peer)


def wait_for_close(peer: socket.socket) -> bytes:
    """Return all that the server sends until it closes the connection."""
    received = b""
    with suppress(ConnectionError):
        while chunk := peer.recv(1 << 16):
            received += chunk
    return received


def send_slowly(peer: socket.socket) -> None:
    """Send one byte every 20 ms, until either end closes."""
    with suppress(OSError):
        while True:
            peer.sendall(b"\x01")
            time.sleep(0.02)


@dataclass(frozen=True)
class RawClient:
    key: LocalAccount
    domain: SigningDomain
    base_model: bytes

    def create_authorization(self, age_seconds: int = 0) -> str:
        access = AccessMessage(int(time.time()) - age_seconds)
        return f"Fedchain {access.time} {self.domain.sign(self.key, access).hex()}"

    def build_head(self, line: str, headers: dict[str, object] | None = None) -> bytes:
        """Return a signed request head. A header whose value is None is omitted."""
        authorization = self.create_authorization()
        fields = {"Host": "coordinator", "Authorization": authorization, **(headers or {})}
        lines = [f"{name}: {value}" for name, value in fields.items() if value is not None]
        return "\r\n".join([f"{line} HTTP/1.1", *lines, "", ""]).encode("latin-1")

    def build_upload_head(
        self,
        update: bytes,
        headers=None,
        *,
        report="{}",
        number=1,
        signer=None,
        path=None,
        **signed,
    ) -> bytes:
        """Return an upload's head. `signer` signs the upload with the changes in `signed`."""
        upload = UploadMessage(number, self.base_model, hash_content(update), report)
        signer = signer or self
        signature = signer.domain.sign(signer.key, replace(upload, **signed))
        defaults = {
            "Content-Length": len(update),
            http_schema.HASH_HEADER: upload.update_hash.hex(),
            http_schema.REPORT_HEADER: report,
            http_schema.SIGNATURE_HEADER: signature.hex(),
        }
        path = path or f"/v1/rounds/{number}/update"
        return self.build_head(f"PUT {path}", defaults | (headers or {}))

    def build_upload(self, update: bytes, **options) -> bytes:
        return self.build_upload_head(update, **options) + update
