"""A store that any web server serves as plain files. It can only be read."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import requests
from requests.adapters import HTTPAdapter

from ...core.errors import TunedbError, UsageError
from ...core.urls import shown
from . import manifest
from .place import Span, broken_off

TIMEOUT_S = 30
CONNECTIONS = 16
RETRY_PAUSES_S = 0.1, 0.5
BUSY = 429, 500, 502, 503, 504


class Web:
    """fsspec's HTTP reads an answer whole, however long, and takes a refusal for a missing file."""

    advice = "Check the URL, its credentials and the network"

    def __init__(self, url: str) -> None:
        self.shown = shown(url)
        address, mark, query = url.partition("#")[0].partition("?")
        self._address, self._query = address.rstrip("/"), mark + query  # a signature goes with every request
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS))

    def files(self) -> dict[str, int]:
        with self._get(manifest.NAME, {"Cache-Control": "no-cache"}) as response:
            sizes = manifest.decoded(response.raw.read(manifest.MAX_BYTES, decode_content=True))
            if sizes is None and response.raw.length_remaining and response.raw.tell() < manifest.MAX_BYTES:
                raise broken_off(self, manifest.NAME)
        if sizes is None:
            raise TunedbError(
                f"the {manifest.NAME} of {self.shown} is damaged, cut short, too large or not tunedb's. "
                "Check the URL and try again; a push to the store's folder or bucket writes that file anew"
            )
        return sizes

    def read(self, name: str, spans: Sequence[Span]) -> list[bytes]:
        parts = []
        for start, end in spans:
            with self._get(name, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}) as response:
                if response.status_code == 200:  # the server knows no ranges
                    content = self._body(name, response, spans[-1][1])
                    return [content[start:end] for start, end in spans]
                parts.append(self._body(name, response, end - start) if response.ok else b"")
        return parts

    def write(self, name: str, content: bytes) -> None:
        self.refuse_changes()

    def delete(self, names: Collection[str]) -> None:
        self.refuse_changes()

    def is_protected(self, name: str) -> bool:
        return True

    def refuse_changes(self) -> NoReturn:
        raise UsageError(f"{self.shown} can only be read. Name the folder or the bucket that the web server serves")

    def _body(self, name: str, response: requests.Response, size: int) -> bytes:
        """Fewer bytes are the file's own fault only if the server has marked the answer's end, and reached it."""
        content: bytes = response.raw.read(size)
        is_complete = response.raw.chunked or response.raw.length_remaining == 0  # a broken chunk raises
        if len(content) < size and not is_complete:
            raise broken_off(self, name)
        return content

    def _get(self, name: str, headers: dict[str, str]) -> requests.Response:
        response = self._answer(f"{self._address}/{name}{self._query}", headers)
        if not response.ok and response.status_code != 416:  # which says that the span is past the end
            response.close()
            if response.status_code in (404, 410):
                raise FileNotFoundError
            response.raise_for_status()
        return response

    def _answer(self, url: str, headers: dict[str, str]) -> requests.Response:
        """urllib3 could retry, but it would log a warning with the signed query in it."""
        get = partial(self._session.get, url, headers=headers, stream=True, timeout=TIMEOUT_S)
        for pause in RETRY_PAUSES_S:
            with suppress(requests.ConnectionError):
                response = get()
                if response.status_code not in BUSY:
                    return response
                response.close()
            time.sleep(pause)
        return get()
