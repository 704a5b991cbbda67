"""A policy behind a server that speaks openpi's protocol: msgpack over a WebSocket."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from allweather.core.errors import AllweatherError, InputError
from allweather.core.imports import require

SCHEMES = ("ws://", "wss://")
CONNECT_SECONDS = 10.0


class Server:
    """Sends each observation as it is, and returns the answer.

    Attributes:
        metadata: What the server said of itself on connecting.
    """

    def __init__(self, address: str, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self._msgpack = require("msgpack", "A policy server")
        require("websockets", "A policy server")
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        self._failures = OSError, EOFError, WebSocketException
        try:
            # A server answers no ping while it computes.
            options: dict[str, Any] = {"compression": None, "max_size": None, "ping_interval": None}
            seconds = min(CONNECT_SECONDS, timeout)
            opened = connect(address, open_timeout=seconds, close_timeout=1, proxy=None, **options)
            self._socket = opened.__enter__()
        except (*self._failures, ValueError) as error:
            raise InputError(
                f"No policy server answers at {address} ({error}). Start it, or check the address."
            ) from None
        weakref.finalize(self, self._socket.close)
        with self._talking():
            self.metadata = self._receive()

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self.address, self._timeout), {"metadata": self.metadata}

    def reset(self) -> None:
        """The protocol has no message for an episode's start."""

    def infer(self, obs: Any) -> Any:
        message = self._msgpack.packb(
            obs if isinstance(obs, Mapping) else {"image": obs}, default=_pack
        )
        with self._talking():
            self._socket.send(message)
            return self._receive()

    def _receive(self) -> Any:
        answer = self._socket.recv(self._timeout)
        if isinstance(answer, str):  # a traceback
            last = answer.strip().rpartition("\n")[2]
            raise AllweatherError(
                f"The policy server at {self.address} answered with an error: {last}. See its log; "
                "--preprocess can give it the keys that it expects."
            )
        return self._msgpack.unpackb(answer, object_hook=_unpack)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        server = f"The policy server at {self.address}"
        try:
            yield
        except TimeoutError:
            self._socket.close()  # or its late answer would pass for the next one
            raise AllweatherError(
                f"{server} gave no answer in {self._timeout:g} s. Check it, or raise "
                "--policy-timeout, and run the same command again."
            ) from None
        except self._failures:
            raise AllweatherError(
                f"{server} closed the connection. Start it, and run the same command again."
            ) from None
        except (ValueError, TypeError, KeyError):
            raise AllweatherError(
                f"{server} does not answer in openpi's protocol. Check the address."
            ) from None


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufUS":
        fields = {b"data": value.tobytes(), b"shape": value.shape}
        return {b"__ndarray__": True, b"dtype": value.dtype.str, **fields}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"dtype": value.dtype.str, b"data": value.item()}
    raise InputError(
        f"The observation holds a {type(value).__name__}, which cannot be sent to a policy server. "
        "Drop it with --preprocess."
    )


def _unpack(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    return fields[b"data"] if b"__npgeneric__" in fields else fields
