"""The `label` verb: opens a folder, takes a port on loopback, and serves until it is stopped."""

import gc
import hashlib
import logging
import os
import socket
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

import waitress

from tf_equivariant.application.project import Project
from tf_equivariant.application.routes import Gate, make_app
from tf_equivariant.core.errors import UserError
from tf_equivariant.core.paths import PathLike, real

_LOOPBACK = "127.0.0.1"
# A folder prefers one port of these, so that a page that is still open finds a restarted server.
_PORTS = range(20_000, 30_000)
# A browser opens six connections, and a label must not wait for two tabs' thumbnails.
_THREADS = 16
# The largest request, in bytes, which is a table of a few million labels.
_MAX_REQUEST = 2**28


class Application:
    """A server that is listening. The arguments are those of the verb."""

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        metadata: PathLike | None = None,
        data: PathLike | None = None,
        features: PathLike | None = None,
    ) -> None:
        if port is not None and not 0 <= port < 2**16:
            raise UserError(f"--port must be from 0 to 65535, not {port}")
        self._project = Project(folder, metadata, data, features)
        self._socket, self._gate = _listen(port, folder), Gate()
        self.port, self.labels = self._socket.getsockname()[1], self._project.store.path
        self.url = self._address(self._gate.token)

    def run(self, open_browser: bool) -> None:
        """Serves until Ctrl-C. Every change is on disk already, so any other end is as safe."""
        # Many thumbnails at once are no fault.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = waitress.create_server(
            make_app(self._project, self._gate),
            sockets=[self._socket],
            threads=_THREADS,
            max_request_body_size=_MAX_REQUEST,
        )
        # A full collection over a large set's labels would delay whichever request it fell in.
        gc.freeze()
        if open_browser:
            # Other users can read a browser's command line, so that address works only once.
            address = self._address(self._gate.ticket)
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        server.run()

    def _address(self, token: str) -> str:
        return f"http://{_LOOPBACK}:{self.port}/?token={token}"


def _listen(port: int | None, folder: Path) -> socket.socket:
    if port is None:
        digest = hashlib.sha256(os.fsencode(real(folder))).digest()
        with suppress(OSError):
            return socket.create_server((_LOOPBACK, _PORTS[int.from_bytes(digest) % len(_PORTS)]))
    try:
        return socket.create_server((_LOOPBACK, port or 0))
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise UserError(f"port {port} cannot be used: {reason}; give another --port") from error
