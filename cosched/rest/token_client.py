"""A client whose every call carries a token, so that the daemon acts as the token's user."""

from collections.abc import Callable
from pathlib import Path

from cosched.client.client import Client
from cosched.net.dialer import Dialer
from cosched.net.framing import HEADER, frame
from cosched.protocol.tokens import WithToken


class TokenClient(Client):
    def __init__(self, path: Path | None, token: str) -> None:
        super().__init__(path)
        self._dialer = _TokenDialer(self.path, token)


class _TokenDialer(Dialer):
    def __init__(self, path: Path, token: str) -> None:
        super().__init__(path)
        self._token = token

    def exchange(self, request: bytearray, timeout_s: float) -> bytearray:
        return super().exchange(self._wrapped(request), timeout_s)

    def send_ahead(self, request: bytearray) -> Callable[[], bytearray] | None:
        return super().send_ahead(self._wrapped(request))

    def _wrapped(self, request: bytearray) -> bytearray:
        return frame(WithToken(self._token, bytes(request[HEADER.size :])))
