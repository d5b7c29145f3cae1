"""Grid'5000's REST API, through python-grid5000, with the time-outs and paging that it lacks."""

import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.backends.base import logger, reading, user_name
from dask_oarnight.errors import BackendDown, BadInput, Refused

_KEYS = ("uri", "username", "password", "verify_ssl", "timeout", "sslcert", "sslkey", "ssluser")
_TIMEOUT = 60
_PAGE = 500


class HttpError(BackendDown):
    """The API answered with an error status."""

    def __init__(self, status: int, body: str) -> None:
        self.status = status
        # When OAR itself failed, its JSON follows the API's own sentence.
        try:
            self.oars_words: str | None = str(json.loads(body[body.index("{") :])["message"])
        except (ValueError, KeyError):
            self.oars_words = None
        super().__init__(
            f"Grid'5000's API answered {status}: {' '.join((self.oars_words or body).split())[:500]}"
        )


class Unauthorized(Refused):
    """The API does not accept the user's name and password."""


def _settings(on_platform: bool) -> dict[str, Any]:
    """The library's own loader answers any mistake with an anonymous client of the real platform."""
    import yaml

    path = Path.home() / ".python-grid5000.yaml"
    if not os.path.lexists(path):
        if on_platform:
            return {}
        raise BadInput(f"Outside Grid'5000, its API needs a username and a password. Put them in {path}.")
    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Mend or remove it.") from None
    except yaml.YAMLError as error:
        # YAML's own message quotes the line, which may be the password's.
        mark = getattr(error, "problem_mark", None)
        raise BadInput(
            f"{path} is not valid YAML{f' near line {mark.line + 1}' if mark else ''}. Mend it."
        ) from None
    if not isinstance(settings, dict) or not settings:
        raise BadInput(f"{path} must hold keys such as username, password and uri. Mend or remove it.")
    for key in settings.keys() - set(_KEYS):
        hint = text.suggestion(str(key), _KEYS)
        raise BadInput(f"{path} has an unknown key.{hint} It takes {', '.join(_KEYS)}.")
    if not str(settings.get("uri", "https://")).startswith(("http://", "https://")):
        raise BadInput(f"The uri in {path} must start with https://.")
    return settings


class Api:
    """One user's connection."""

    def __init__(self, on_platform: bool) -> None:
        self._settings = _settings(on_platform)
        self.user = str(self._settings.get("username") or user_name())

    def forget_password(self) -> None:
        self._settings = {
            key: value for key, value in self._settings.items() if key not in ("username", "password")
        }
        self.user = user_name()
        vars(self).pop("_client", None)

    @cached_property
    def _client(self) -> Any:
        import grid5000
        from requests.adapters import HTTPAdapter, Retry

        settings = {"timeout": _TIMEOUT} | {
            key: value for key, value in self._settings.items() if value is not None
        }
        settings |= {
            key: str(settings[key]).rstrip("/" * (key == "uri"))
            for key in ("uri", "password")
            if key in settings
        }
        client = grid5000.Grid5000(**settings)
        # Its six tries would hold "status" up for minutes. A POST is never sent twice.
        retry = Retry(
            total=1, backoff_factor=0.3, status_forcelist=(500, 502, 503, 504), raise_on_status=False
        )
        for scheme in ("http://", "https://"):
            client.session.mount(scheme, HTTPAdapter(max_retries=retry))
        return client

    def request(self, verb: str, path: str, body: Any = None, **query: object) -> Any:
        import requests
        from grid5000.exceptions import Grid5000Error

        logger.debug("%s %s %s", verb, path, body or query or "")
        try:
            reply = self._client.http_request(verb, path, query_data=query, post_data=body)
            logger.debug("%s", reply.text[:20_000])
            return reply.json() if verb != "DELETE" else None
        except Grid5000Error as error:
            logger.debug("%s", error)
            if error.response_code in (401, 403):
                raise Unauthorized(
                    f"Grid'5000's API does not let {self.user} do that ({error.response_code}). "
                    "Check username and password in ~/.python-grid5000.yaml."
                ) from None
            raise HttpError(
                error.response_code, (error.response_body or b"").decode(errors="replace")
            ) from None
        except (requests.RequestException, ValueError) as error:
            raise BackendDown(
                f"Grid'5000's API gave no usable answer ({type(error).__name__}). Try again later."
            ) from None

    def get(self, path: str, **query: object) -> Any:
        return self.request("GET", path, **query)

    def items(self, path: str, **query: object) -> Iterator[dict[str, Any]]:
        offset = 0
        while True:
            page = self.get(path, **query, limit=_PAGE, offset=offset)
            with reading("Grid'5000's API", page):
                items, total = list(map(dict, page["items"])), int(page["total"])
            yield from items
            offset += len(items)
            if not items or offset >= total:
                return
