"""Writes docs/api.md from the public names' docstrings. Run it with `make docs`."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from tf_equivariant.commands.startup import prepare_tensorflow

MODULES = ["", ".methods", ".recipes", ".backbones", ".geometry", ".layers", ".losses"]
PAGE = Path(__file__).with_name("api.md")
_INTRODUCTION = """\
Use this page to look up a public name. To get started, see the [guide](guide.md#the-same-in-python)
or [In your own Keras code](keras.md). `make docs` writes this page from the docstrings, whose
examples run as tests. In them, `photos` is a folder of 60 small pictures in three classes."""
# A subclass writes these. Of other Keras objects, the constructor and the docstring say enough.
_BASES = {"Method", "Backbone", "ConvolutionalBackbone"}
# A section's heading and its indented body, which may hold blank lines.
_SECTION = re.compile(r"(?m)^(Args|Returns|Raises|Example):((?:\n+ {4}.*)+)")


def render() -> str:
    parts = ["# Python API", _INTRODUCTION]
    for suffix in MODULES:
        module = importlib.import_module(f"tf_equivariant{suffix}")
        parts += [f"## `{module.__name__}`", _text(module)]
        for name in module.__all__:
            thing = getattr(module, name)
            parts += [f"### `{name}`", _signature(name, thing), _text(thing)]
            if inspect.isclass(thing) and (name in _BASES or not hasattr(thing, "get_config")):
                for key, member in vars(thing).items():
                    member = getattr(thing, key) if isinstance(member, classmethod) else member
                    if inspect.isroutine(member) and key[0] != "_" and member.__doc__:
                        parts += [f"#### `{name}.{key}`", _signature(key, member), _text(member)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _signature(name: str, thing: Any) -> str:
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return ""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        plain = each.default is None or isinstance(each.default, str | float | tuple | int)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words += [] if "self" in each.name else [f"{stars}{each.name}{default}"]
    return f"```python\n{name}({', '.join(words)})\n```"


def _text(thing: Any) -> str:
    """Returns a Google-style docstring as Markdown."""
    prose, *rest = _SECTION.split(inspect.cleandoc(thing.__doc__ or ""))
    parts = [prose]
    for heading, body, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [_section(heading, textwrap.dedent(body).strip()), after]
    return "\n\n".join(filter(None, map(str.strip, parts)))


def _section(heading: str, body: str) -> str:
    if heading == "Example":
        return f"**Example:**\n\n```pycon\n{body}\n```"
    if heading == "Returns":
        return f"**Returns:**\n{body}"
    # An entry such as "name: text" becomes an item, which takes in its indented continuation lines.
    body = re.sub(r"(?m)^(\*{0,2}\w+): ", r"- `\1`: ", re.sub(r"\n +", " ", body))
    return body if heading == "Args" else f"**{heading}:**\n{body}"


if __name__ == "__main__":
    prepare_tensorflow()
    PAGE.write_text(render(), encoding="utf-8")
