"""Puts the scheduler's web pages behind the run's token: users who share a node share its loopback."""

import hmac
import warnings
from typing import Any
from urllib.parse import parse_qs

from distributed import Scheduler
from distributed.http import get_handlers
from tornado import httputil, routing, web


class _Door(web.RequestHandler):
    def initialize(self, cookie: tuple[str, str] | None) -> None:
        self._cookie = cookie

    def prepare(self) -> None:
        if self._cookie:
            self.set_cookie(*self._cookie, httponly=True, samesite="Lax")
            self.redirect("/" + self.request.path.lstrip("/\\"))
        else:
            self.set_status(403)
            self.finish("This dashboard needs its token. 'oarnight dashboard RUN' prints the link.")


class _Guard(routing.Router):
    def __init__(self, scheduler: Scheduler, token: str, prefix: str) -> None:
        self._scheduler, self._token, self._prefix = scheduler, token, prefix
        # Browsers share cookies between ports, so each run has its own.
        self._cookie = f"oarnight-{scheduler.http_server.port}"
        self._doors = web.Application(log_function=lambda handler: None)
        self._has_plots = False

    def find_handler(
        self, request: httputil.HTTPServerRequest, **kwargs: Any
    ) -> httputil.HTTPMessageDelegate | None:
        cookie = request.cookies.get(self._cookie)
        if cookie and self._is_token(cookie.value):
            self._load_plots()
            handler: httputil.HTTPMessageDelegate = self._scheduler.http_application.find_handler(
                request, **kwargs
            )
            return handler
        admitted = any(map(self._is_token, parse_qs(request.query).get("token", ())))
        arguments = {"cookie": (self._cookie, self._token) if admitted else None}
        return self._doors.get_handler_delegate(request, _Door, arguments)

    def _is_token(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(errors="replace"), self._token.encode())

    def _load_plots(self) -> None:
        """Bokeh takes a second to import, and most nights nobody looks."""
        if self._has_plots:
            return
        self._has_plots, scheduler = True, self._scheduler
        try:
            from distributed.dashboard.scheduler import connect
        except ImportError:
            advice = get_handlers(scheduler, ["distributed.http.scheduler.missing_bokeh"], self._prefix)
            scheduler.http_application.add_handlers(".*", advice)
        else:
            connect(scheduler.http_application, scheduler.http_server, scheduler, prefix=self._prefix)


def guard(scheduler: Scheduler, token: str, prefix: str, wanted: bool) -> str | None:
    """The path that opens the dashboard, or None if it is off. Call it before the event loop turns."""
    server = scheduler.http_server
    if wanted and getattr(server, "request_callback", None) is scheduler.http_application:
        server.request_callback = _Guard(scheduler, token, prefix)
        return f"{prefix.rstrip('/')}/status?token={token}"
    if wanted:
        warnings.warn(
            "The dashboard cannot be protected with this version of Dask, so it is off.", stacklevel=1
        )
    server.stop()
    return None
