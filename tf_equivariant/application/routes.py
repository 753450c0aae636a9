"""The application's HTTP interface, in Flask. `page/served/` is its only client.

No request names a path. An image is asked for by its row, so nothing but the set's own can be read.
"""

import gzip
import secrets
import threading
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, request
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from tf_equivariant.application import actions
from tf_equivariant.application.pictures import Contrast
from tf_equivariant.application.project import Edition, Project
from tf_equivariant.core.errors import UserError

# The port is not checked, since an SSH tunnel may have another at its near end.
_OWN_HOSTS = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# A picture's address holds the token and the edition, so it never stands for another image.
_CACHED = {"Cache-Control": "private, max-age=3600"}


class Gate:
    """The secrets of one run: the `token`, and a `ticket` that is exchanged for it once."""

    def __init__(self) -> None:
        self.token, self.ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._ticket_used = threading.Lock()

    def check(self) -> Any:
        """Refuses the request, or returns a redirection, or None to let it pass."""
        # Any other name is a web site that has pointed its own at this machine (DNS rebinding).
        if urlsplit(f"//{request.host}").hostname not in _OWN_HOSTS:
            abort(403, "This server answers only to 127.0.0.1 and localhost.")
        if request.origin not in (None, f"http://{request.host}"):
            abort(403, "This server answers only its own page.")
        given = request.args.get("token", "").encode()
        if secrets.compare_digest(given, self.token.encode()):
            return None
        is_ticket = secrets.compare_digest(given, self.ticket.encode())
        if not (is_ticket and self._ticket_used.acquire(blocking=False)):
            abort(403, "Open the address that `tf-equivariant label` printed, with its token.")
        return redirect(f"/?token={self.token}")


def make_app(project: Project, gate: Gate) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.before_request(gate.check)

    def edition_of(row: int) -> Edition:
        """Returns the clustering that the page shows, in which `row` must be an image."""
        edition = project.edition
        if request.args.get("edition") != edition.key:
            abort(409, "The folder has been clustered again.")
        if row >= len(edition.ids):
            abort(404)
        return edition

    @app.get("/")
    def page() -> Response:
        project.reopen_if_clustered()
        packed = project.edition.page
        if request.accept_encodings["gzip"]:
            return Response(packed, mimetype="text/html", headers={"Content-Encoding": "gzip"})
        return Response(gzip.decompress(packed), mimetype="text/html")

    @app.get("/state")
    def state() -> dict[str, Any]:
        return project.state(request.args.get("edition"), request.args.get("since", ""))

    @app.post("/changes")
    def change() -> dict[str, Any]:
        action = actions.parse(request.get_data())
        outcome = project.perform(action)
        return {"outcome": outcome, "state": state()}

    @app.get("/predictions")
    def predictions() -> dict[str, Any]:
        return edition_of(0).predictions.latest

    @app.get("/neighbours/<int:row>")
    def neighbours(row: int) -> list[int]:
        return edition_of(row).neighbours(row)

    @app.get("/thumbnails/<int:row>")
    def thumbnail(row: int) -> Response:
        picture = edition_of(row).pictures.thumbnail(row) or abort(404)
        return Response(picture, mimetype="image/jpeg", headers=_CACHED)

    @app.get("/originals/<int:row>")
    def original(row: int) -> Response:
        contrast = Contrast.model_validate(request.args.to_dict())
        picture = edition_of(row).pictures.original(row, contrast) or abort(404)
        return Response(picture, mimetype="image/png")

    @app.get("/originals/<int:row>/facts")
    def facts(row: int) -> dict[str, Any]:
        return edition_of(row).pictures.facts(row) or abort(404)

    @app.get("/frames/<int:row>")
    def frame(row: int) -> Response:
        contrast = Contrast.model_validate(request.args.to_dict())
        picture = edition_of(row).pictures.frame(row, contrast) or abort(404)
        return Response(picture, mimetype="image/png", headers=_CACHED)

    @app.get("/frames/<int:row>/regions")
    def regions(row: int) -> dict[str, Any]:
        return edition_of(row).pictures.regions_around(row) or abort(404)

    @app.errorhandler(HTTPException)
    @app.errorhandler(UserError)
    @app.errorhandler(ValidationError)
    @app.errorhandler(OSError)
    def refuse(error: Exception) -> Response:
        """The page drops a change that is refused with 400, and sends any other again."""
        if isinstance(error, HTTPException):
            text, status = error.description, error.code
        elif isinstance(error, ValidationError):
            text, status = f"the request is malformed: {error.errors()[0]['msg']}", 400
        elif isinstance(error, actions.Refused):
            text, status = str(error), 400
        else:
            text, status = getattr(error, "strerror", None) or str(error), 503
        return Response(str(text).encode(errors="backslashreplace"), status, mimetype="text/plain")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return app
