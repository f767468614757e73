"""The app's local HTTP server: authorization, routing and execution of requests."""

import asyncio
import json
import secrets
import signal
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NoReturn
from urllib.parse import quote

from tornado import httpserver, netutil, web

from partialout import PartialOutError
from partialout.app import downloads, responses
from partialout.app.analysis import fit_model
from partialout.app.checks import CheckRun
from partialout.app.errors import JsonResponse, serialize_error
from partialout.app.examples import EXAMPLES
from partialout.app.form_state import FormState
from partialout.app.uploads import MAX_UPLOAD_BYTES, UPLOAD_TOO_LARGE_MESSAGE, FileStore
from partialout.toolkit.checks import run_cancellable
from partialout.toolkit.pages import build_page, reset_jit_counters

HOST = "127.0.0.1"
_MAX_FORM_STATE_BYTES = 1_000_000
_SCRIPT_FILES = (
    "elements.js", "patch.js", "state.js", "encodings.js", "controls.js", "filters.js", "fixes.js",
    "form.js", "checks.js", "answer.js", "data.js", "navigation.js", "opening.js", "main.js",
)  # fmt: skip


@dataclass(frozen=True)
class Session:
    """The state that the request handlers share: port, access token, files and executor."""

    port: int
    token: str
    file_store: FileStore
    executor: ThreadPoolExecutor
    """A single-thread executor, so that an open file is never read concurrently."""
    check_executor: ThreadPoolExecutor
    """A second single-thread executor, so that no answer waits for a check."""
    initial_file_key: str | None
    """The key of the file that was named on the command line."""

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/{self.token}/"


@web.stream_request_body
class _AuthorizedHandler(web.RequestHandler):
    """A handler that rejects cross-site and tokenless requests before reading their body."""

    max_body_bytes = _MAX_FORM_STATE_BYTES
    size_limit_message = "The request is too large."

    def initialize(self, session: Session) -> None:
        self.session = session
        self.body_buffer = bytearray()
        self.disconnect_event = threading.Event()

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Referrer-Policy", "same-origin")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cross-Origin-Resource-Policy", "same-origin")

    def prepare(self) -> None:
        headers, port = self.request.headers, self.session.port
        # Guard against DNS rebinding (Host) and cross-site form posts (Origin).
        host = headers.get("Host", "").removesuffix(f":{port}" if port == 80 else "")
        allowed_hosts = [name if port == 80 else f"{name}:{port}" for name in (HOST, "localhost")]
        token = self.request.path.removeprefix("/").partition("/")[0]
        if (
            host not in allowed_hosts
            or headers.get("Origin", f"http://{host}") != f"http://{host}"
            or not secrets.compare_digest(token.encode(), self.session.token.encode())
        ):
            self.reject_request(403, "Open the full URL that `partialout app` printed.")
        content_length = headers.get("Content-Length", "0")
        if not (
            content_length.isdecimal()
            and len(content_length) < 19
            and int(content_length) <= self.max_body_bytes
        ):
            self.reject_request(413, self.size_limit_message)
        self.request.connection.set_max_body_size(self.max_body_bytes)  # type: ignore[union-attr]

    def reject_request(self, status: int, message: str) -> NoReturn:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        raise web.Finish(message)

    def data_received(self, chunk: bytes) -> None:
        self.body_buffer += chunk

    def on_connection_close(self) -> None:
        self.disconnect_event.set()
        super().on_connection_close()


class _PageHandler(_AuthorizedHandler):
    """The handler that serves the page, with a nonce-based content security policy."""

    def get(self) -> None:
        nonce = secrets.token_urlsafe()
        self.set_header(
            "Content-Security-Policy",
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; "
            "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'",
        )
        settings = {
            "initialFileKey": self.session.initial_file_key,
            "maxUploadBytes": MAX_UPLOAD_BYTES,
            "uploadTooLargeMessage": UPLOAD_TOO_LARGE_MESSAGE,
        }
        page = build_page(
            "partialout.app.page", "app.html", title="partialout", styles=["app.css"],
            scripts=_SCRIPT_FILES, nonce=nonce, examples=EXAMPLES, data=settings,
            megabytes=MAX_UPLOAD_BYTES // 10**6,
        )  # fmt: skip
        self.write(page)


class _FallbackHandler(_AuthorizedHandler):
    """The handler that adds a missing final slash to the page's URL, and otherwise returns 404."""

    def get(self) -> None:
        if self.request.path != f"/{self.session.token}":
            raise web.HTTPError(404)
        self.redirect(f"{self.request.path}/")


class _UploadHandler(_AuthorizedHandler):
    """The handler that streams an upload to disk and responds with the file's key.

    Buffering the body in memory first takes four times as long.
    """

    SUPPORTED_METHODS = ("POST",)
    max_body_bytes, size_limit_message = MAX_UPLOAD_BYTES, UPLOAD_TOO_LARGE_MESSAGE
    upload_file: IO[bytes] | None = None
    os_error: OSError | None = None

    def prepare(self) -> None:
        super().prepare()
        self.file_name = PureWindowsPath(self.get_query_argument("name", "")).name[-255:] or "data"
        self.upload_path = self.session.file_store.make_upload_path(self.file_name)
        self.data_received(b"")

    def data_received(self, chunk: bytes) -> None:
        try:
            self.upload_file = self.upload_file or self.upload_path.open("wb")
            self.upload_file.write(chunk)
            self.upload_file.flush()
        except OSError as error:
            self.os_error = error

    def post(self) -> None:
        file_store = self.session.file_store
        is_pasted = self.get_query_argument("pasted", None) is not None
        add_file = file_store.add_pasted_cells if is_pasted else file_store.add_upload
        if self.os_error is None:
            try:
                self.write({"file": add_file(self.upload_path, self.file_name)})
            except OSError as error:
                self.os_error = error
        if self.os_error is not None:
            message = (
                f"Cannot write a temporary copy of {self.file_name}: {self.os_error.strerror}. "
                "Free some disk space."
            )
            self.write({"error": serialize_error(PartialOutError(message, code="write_failed"))})
        self._close_file(keep_file=self.os_error is None)

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._close_file(keep_file=False)

    def _close_file(self, keep_file: bool) -> None:
        file, self.upload_file = self.upload_file, None
        if file is not None:
            with suppress(OSError):
                file.close()
            if not keep_file:
                self.upload_path.unlink(missing_ok=True)


class _FormHandler(_AuthorizedHandler):
    """A handler whose request body holds JSON form states. An invalid body gets status 400."""

    def parse_form_states(self) -> list[FormState]:
        """Return the form states in the body, which is one state or a list of them."""
        try:
            body = json.loads(self.body_buffer)
            return list(
                map(FormState.from_json, body if isinstance(body, list) and body else [body])
            )
        except AttributeError, RecursionError, TypeError, ValueError:
            self.reject_request(400, "The request body is not a valid form state.")

    async def run_task(
        self, executor: ThreadPoolExecutor, form_state: FormState, task: Callable[[], Any]
    ) -> Any:
        """Return `task()` from `executor`, or the JSON of a `PartialOutError` or `MemoryError`.

        Return {} if the client disconnects before the task starts.
        """

        def run_and_catch() -> Any:
            if self.disconnect_event.is_set():  # The page aborts a request that is out of date.
                return {}
            reset_jit_counters()
            try:
                return task()
            except PartialOutError as error:
                return {"error": serialize_error(error, form_state.na)}
            except MemoryError:
                message = (
                    "There is not enough memory. Use fewer rows or columns, or `partialout fit`."
                )
                return {"error": serialize_error(PartialOutError(message, code="out_of_memory"))}

        return await asyncio.wrap_future(executor.submit(run_and_catch))


class _ComputeHandler(_FormHandler):
    """The handler that responds with a table, an answer or a file download."""

    async def post(self, kind: str, download: str | None) -> None:
        form_state, *source_states = self.parse_form_states()
        file_store = self.session.file_store

        def compute_response() -> Any:
            if download:
                return downloads.build_download(file_store, form_state, download)
            if kind == "table":
                return responses.build_open_response(file_store, form_state, *source_states[:1])
            return responses.build_fit_response(file_store, form_state)

        response = await self.run_task(self.session.executor, form_state, compute_response)
        if isinstance(response, tuple):
            file_name, content = response
            self.set_header("Content-Type", "application/octet-stream")
            encoded_name = quote(file_name, safe="", errors="replace")
            self.set_header("Content-Disposition", f"attachment; filename*=UTF-8''{encoded_name}")
            self.write(content)
        else:
            self.write(response)


class _CheckHandler(_FormHandler):
    """The handler that runs the next check, or renders the detail of one, until a disconnection."""

    get_check_run = staticmethod(lru_cache(maxsize=1)(CheckRun))

    async def post(self, detail_name: str | None) -> None:
        form_state, session = self.parse_form_states()[0], self.session
        fit = await self.run_task(
            session.executor, form_state, lambda: fit_model(session.file_store, form_state)[0]
        )

        def compute_response() -> JsonResponse:
            check_run = self.get_check_run(fit)
            if detail_name:
                return check_run.render_detail(detail_name, form_state.width)
            check_run.run_next_check()
            return check_run.serialize()

        if isinstance(fit, dict):
            self.write(fit)
            return
        self.write(
            await self.run_task(
                session.check_executor,
                form_state,
                lambda: run_cancellable(compute_response, self.disconnect_event) or {},
            )
        )


def serve_app(file: str | None = None, *, port: int = 0, browser: bool = True) -> None:
    """Serve the app on 127.0.0.1 until interrupted, and then delete the uploaded files.

    `file` is opened at startup, and a `port` of 0 selects a free port. If `browser` is true, the
    page opens in the default browser. Raise `PartialOutError` if `file` cannot be read or `port` is
    unavailable.
    """
    with (
        tempfile.TemporaryDirectory(prefix="partialout-", ignore_cleanup_errors=True) as directory,
        ThreadPoolExecutor(1) as executor,
        ThreadPoolExecutor(1) as check_executor,
    ):
        file_store = FileStore(Path(directory))
        initial_file_key = None if file is None else file_store.add_local_file(file)
        try:
            sockets = netutil.bind_sockets(port, HOST)
        except OSError as error:
            raise PartialOutError(
                f"Cannot use port {port}: {error.strerror}. Choose another, or omit --port.",
                code="port_unavailable",
            ) from error
        session = Session(
            sockets[0].getsockname()[1],
            secrets.token_urlsafe(24),
            file_store,
            executor,
            check_executor,
            initial_file_key,
        )
        asyncio.run(_run_server(session, sockets, browser))


def _preload_libraries(session: Session) -> None:
    """Fit and check an example, to import the libraries while the user picks a file.

    An import holds the interpreter lock, so one that a later check triggered would slow an answer.
    """
    form_state = FormState.from_json(EXAMPLES[2].choices)
    responses.build_fit_response(session.file_store, FormState.from_json(EXAMPLES[1].choices))
    check_run = CheckRun(fit_model(session.file_store, form_state)[0])
    session.check_executor.submit(check_run.run_all_checks)


async def _run_server(session: Session, sockets: list[Any], opens_browser: bool) -> None:
    """Print the URL and serve `session` on `sockets` until a stop signal arrives.

    If `opens_browser` is true, also open the page in the default browser.
    """
    handler_args = {"session": session}
    download_pattern = "|".join([*downloads.DOWNLOAD_SUFFIXES, "cells"])
    application = web.Application(
        [
            (r"/[^/]+/", _PageHandler, handler_args),
            (r"/[^/]+/upload", _UploadHandler, handler_args),
            (
                rf"/[^/]+/(table|answer|download/({download_pattern}))",
                _ComputeHandler,
                handler_args,
            ),
            (r"/[^/]+/checks(?:/(\w+))?", _CheckHandler, handler_args),
            (r".*", _FallbackHandler, handler_args),
        ],
        log_function=lambda handler: None,  # An access log would expose the token.
    )
    server = httpserver.HTTPServer(application, max_body_size=_MAX_FORM_STATE_BYTES)
    server.add_sockets(sockets)
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
    stop_signals = [
        signal_member
        for signal_member in signal.Signals
        if signal_member.name in ("SIGINT", "SIGTERM", "SIGHUP")
    ]
    for stop_signal in stop_signals:
        signal.signal(stop_signal, lambda *_: loop.call_soon_threadsafe(stop_event.set))
    print(session.url, flush=True)
    print("The app is at that address, on this computer only. Ctrl-C stops it.", file=sys.stderr)
    session.executor.submit(_preload_libraries, session)
    if opens_browser:  # webbrowser.open blocks with some browsers.
        threading.Thread(target=webbrowser.open, args=[session.url], daemon=True).start()
    await stop_event.wait()
    for stop_signal in stop_signals:  # A second Ctrl-C interrupts the running computation.
        signal.signal(stop_signal, signal.default_int_handler)
    server.stop()
    await server.close_all_connections()
    for executor in (session.executor, session.check_executor):
        executor.shutdown(wait=False, cancel_futures=True)
