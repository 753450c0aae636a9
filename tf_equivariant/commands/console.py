"""What every command prints: results on stdout, notes on stderr, and one line for a user's error.

A command runs inside `console()`, parses its flags with a `Parser`, and ends with `show`.
"""

import argparse
import json
import logging
import os
import re
import signal
import sqlite3
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tqdm import tqdm

from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.errors import UserError, counted, is_disk_full
from tf_equivariant.core.settings import flag

# A verb's result, which --json prints, and the lines that are printed otherwise.
Outcome = tuple[Any, list[str]]

# Control codes, line breaks, changes of direction, and the bytes of names that are not UTF-8.
_CONTROLS = re.compile(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The settings that decide how much memory a command needs. Each command has only some.
_SIZE_SETTINGS = ("batch_size", "image_size", "pretrained_size")
_running: ContextVar[argparse.ArgumentParser | None] = ContextVar("running", default=None)


class Service(NamedTuple):
    """The outcome of a verb that goes on working once its result has been printed."""

    result: Any
    lines: list[str]
    run: Callable[[], None]


class Parser(argparse.ArgumentParser):
    """A parser that raises `UserError` for a wrong command line."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        # A verb's parser is called after the program's, so it is the one that stays.
        _running.set(self)
        return super().parse_known_args(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


@contextmanager
def console() -> Iterator[None]:
    """Surrounds a command. A user's error ends it with one line and exit status 2."""
    prepare_tensorflow()
    logger, notes = logging.getLogger("tf_equivariant"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    # TensorFlow gives the root logger a handler, which would print each note again.
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if not sys.warnoptions:
                # These are meant for a library's maintainers, and do not affect a result.
                for category in DeprecationWarning, PendingDeprecationWarning, FutureWarning:
                    warnings.simplefilter("ignore", category)
            yield
    except KeyboardInterrupt:
        logger.info("Interrupted.")
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python flushes stdout as it exits, which would raise this again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not (message := _explain(error)):
            raise
        logger.error(message)
        sys.exit(2)
    finally:
        logger.removeHandler(notes)
        logger.propagate = True


def skipped_note(done: Mapping[str, Any]) -> str:
    return f"; skipped {counted(len(done['skipped']), 'file')}" if done["skipped"] else ""


def head_export_lines(done: Mapping[str, Any]) -> list[str]:
    return [f"Export, for `predict`: {done['export']}"] if "export" in done else []


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def show(result: Any, lines: list[str], as_json: bool) -> None:
    text = json.dumps(result, indent=2) if as_json else "\n".join(map(_one_line, lines))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(prefix + _one_line(record.getMessage()), file=sys.stderr)


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    first_paragraph = str(message).strip().partition("\n\n")[0]
    logging.getLogger(__name__).warning("%s", " ".join(first_paragraph.split()))


def _one_line(text: str) -> str:
    """Escapes line breaks and control codes, so that a file's name cannot act on a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _explain(error: Exception) -> str | None:
    """Returns what to tell the user, or None for a bug, whose traceback should be shown."""
    if isinstance(error, UserError):
        return str(error)
    if is_disk_full(error):
        return (
            "the disk is full; all that was saved is intact, so free some space and run this again"
        )
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        return f"out of memory; {_memory_advice()}"
    if isinstance(error, sqlite3.DatabaseError):
        from tf_equivariant.data.cache import cache_folder

        return (
            f"the image cache failed ({error}); delete {cache_folder()} or set TF_EQUIVARIANT_CACHE"
        )
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return None


def _memory_advice() -> str:
    """Returns advice that names only flags of the running command."""
    parser = _running.get()
    flags = [flag(name) for name in _SIZE_SETTINGS if parser and parser.get_default(name)]
    smaller = f"a smaller {' or '.join(flags)}, " if flags else ""
    return f"try {smaller}fewer images, or a machine with more memory"
