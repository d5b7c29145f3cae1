"""Puts the scheduler's web pages behind the run's token: users who share a node share its loopback."""

import hmac
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from distributed import Scheduler
from tornado import httputil, routing, web

from dask_oarnight import dask_internals
from dask_oarnight.transport.messages import DashboardAddress


class _LoginPage(web.RequestHandler):
    """Trades the token in a link for a cookie, or refuses."""

    def initialize(self, cookie: tuple[str, str] | None) -> None:
        self._cookie = cookie

    def prepare(self) -> None:
        if self._cookie:
            self.set_cookie(*self._cookie, httponly=True, samesite="Lax")
            self.redirect("/" + self.request.path.lstrip("/\\"))
        else:
            self.set_status(403)
            self.finish("This dashboard needs its token. 'oarnight dashboard RUN' prints the link.")


class _TokenRouter(routing.Router):
    """Passes on to Dask's pages only the requests that have the cookie."""

    def __init__(self, token: str, add_plots: Callable[[], None], pages: routing.Router, port: int) -> None:
        self._token, self._add_plots, self._pages = token, add_plots, pages
        # Browsers share cookies between ports, so each run has its own.
        self._cookie = f"oarnight-{port}"
        self._login = web.Application(log_function=lambda handler: None)
        self._has_plots = False

    def find_handler(
        self, request: httputil.HTTPServerRequest, **kwargs: Any
    ) -> httputil.HTTPMessageDelegate | None:
        cookie = request.cookies.get(self._cookie)
        if cookie and self._is_token(cookie.value):
            # Bokeh takes a second to import, and most nights nobody looks.
            if not self._has_plots:
                self._has_plots = True
                self._add_plots()
            return self._pages.find_handler(request, **kwargs)
        admitted = any(map(self._is_token, parse_qs(request.query).get("token", ())))
        arguments = {"cookie": (self._cookie, self._token) if admitted else None}
        return self._login.get_handler_delegate(request, _LoginPage, arguments)

    def _is_token(self, offered: str) -> bool:
        return hmac.compare_digest(offered.encode(errors="replace"), self._token.encode())


def protect(scheduler: Scheduler, token: str, prefix: str, wanted: bool) -> DashboardAddress:
    """Call it before the event loop turns."""
    router = partial(_TokenRouter, token, partial(dask_internals.add_plots, scheduler, prefix))
    port = dask_internals.intercept_http(scheduler, router) if wanted else None
    if port:
        return DashboardAddress(port=port, path=f"{prefix.rstrip('/')}/status?token={token}")
    dask_internals.stop_http(scheduler)
    return DashboardAddress()
