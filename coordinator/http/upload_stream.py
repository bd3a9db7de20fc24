"""Streams an upload's body to disk, with validation and a stall timeout, a chunk at a time."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from starlette.requests import ClientDisconnect, Request

from coordinator.errors import RequestRejectedError
from fl_common.http_schema import MIN_PROGRESS_BYTES
from fl_core.updates.validation import MAX_HEADER_BYTES, UpdateError, UpdateValidator
from fl_core.updates.weights import WeightLayout

# Without it, a silently dropped connection would block the client's retry until the deadline.
STALL_TIMEOUT_SECONDS = 30.0
# A tiny chunk costs more memory than it holds.
_MAX_BUFFERED_CHUNKS = 64


class UploadStorage(Protocol):
    """Where uploads are written: the store, or the trial service."""

    def create_temporary_file(self) -> AbstractContextManager[Path]: ...

    def record_write_error(self, error: OSError) -> Exception: ...


def _read_content_length(request: Request, max_bytes: int) -> int:
    length = request.headers.get("Content-Length", "")
    if not length.isdecimal() or "Transfer-Encoding" in request.headers:
        raise RequestRejectedError(411, "no-length", "the upload must state its Content-Length")
    if int(length) > max_bytes:
        raise RequestRejectedError(
            413, "too-large", f"Content-Length must be at most {max_bytes} bytes for an update"
        )
    return int(length)


async def _iter_chunks(request: Request, seconds_left: float) -> AsyncIterator[bytes]:
    """Yield the body. Time that the caller spends on a chunk does not count as a stall."""
    clock, stream = asyncio.get_running_loop().time, request.stream()
    deadline, stall_timeout, progress_bytes = clock() + seconds_left, STALL_TIMEOUT_SECONDS, 0
    while True:
        start_time = clock()
        try:
            async with asyncio.timeout_at(min(deadline, start_time + stall_timeout)):
                chunk = await anext(stream, b"")
        except TimeoutError:
            if start_time + stall_timeout < deadline:
                raise RequestRejectedError(
                    408,
                    "stalled",
                    f"under {MIN_PROGRESS_BYTES} bytes arrived in {STALL_TIMEOUT_SECONDS:g} s",
                ) from None
            raise RequestRejectedError(
                409, "late", "the deadline passed during the upload"
            ) from None
        except ClientDisconnect:
            raise RequestRejectedError(400, "cut-short", "the upload ended early") from None
        if not chunk:
            return
        stall_timeout -= clock() - start_time
        progress_bytes += len(chunk)
        if progress_bytes >= MIN_PROGRESS_BYTES:
            stall_timeout, progress_bytes = STALL_TIMEOUT_SECONDS, 0
        yield chunk


async def discard_body(request: Request, max_bytes: int, timeout_seconds: float) -> None:
    """Read the body of `request` at an upload's minimum rate, and store none of it.

    Raise `RequestRejectedError` if it exceeds `max_bytes` or `timeout_seconds`, or stalls.
    """
    _read_content_length(request, max_bytes)
    async for _ in _iter_chunks(request, timeout_seconds):
        pass


def _write_chunks(
    buffered: list[bytes], update_digest: Callable[[bytes], None], output: BinaryIO
) -> None:
    for chunk in buffered:
        update_digest(chunk)
        output.write(chunk)
    buffered.clear()


@asynccontextmanager
async def receive_update(
    request: Request,
    store: UploadStorage,
    layout: WeightLayout,
    update_hash: bytes,
    seconds_left: float,
) -> AsyncIterator[Path]:
    """Yield a temporary file in `store` with the body of `request`, deleted unless it is moved.

    Raise `RequestRejectedError` unless the body is a valid update for `layout`, has `update_hash`,
    and arrives within `seconds_left`. Raise the store's error if a write fails.
    """
    is_short = _read_content_length(request, layout.max_update_bytes) < 4 * layout.size
    validator, digest, cleanup = UpdateValidator(layout.size), hashlib.sha256(), ExitStack()
    get_chunk_bytes = request.state.connection.get_chunk_bytes
    buffered: list[bytes] = []
    received_bytes = written_bytes = 0

    def open_file() -> tuple[Path, BinaryIO]:
        file = cleanup.enter_context(store.create_temporary_file())
        return file, cleanup.enter_context(file.open("wb"))

    def close_file() -> None:
        _write_chunks(buffered, digest.update, output)
        output.close()

    try:
        file, output = await asyncio.to_thread(open_file)
        async for chunk in _iter_chunks(request, seconds_left):
            validator.feed(chunk)
            buffered.append(chunk)
            received_bytes += len(chunk)
            # An error in the header is more specific than `truncated`, so the header comes first.
            if is_short and received_bytes >= MAX_HEADER_BYTES:
                validator.finish()
            if (
                received_bytes - written_bytes >= get_chunk_bytes()
                or len(buffered) >= _MAX_BUFFERED_CHUNKS
            ):
                await asyncio.to_thread(_write_chunks, buffered, digest.update, output)
                written_bytes = received_bytes
        validator.finish()
        await asyncio.to_thread(close_file)
        if digest.digest() != update_hash:
            raise RequestRejectedError(400, "wrong-hash", "the body is not the signed update")
        yield file
    except UpdateError as error:
        status = 413 if error.code == "too-large" else 422
        raise RequestRejectedError(status, error.code, str(error)) from None
    except OSError as error:
        raise store.record_write_error(error) from None
    finally:
        await asyncio.to_thread(cleanup.close)
