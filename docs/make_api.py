"""Writes docs/api.md from the public names' docstrings. Run it with `make docs`."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from tf_equivariant.commands.startup import prepare_tensorflow

MODULES = ["", ".methods", ".recipes", ".backbones", ".geometry", ".layers", ".losses"]
PAGE = Path(__file__).with_name("api.md")
# A subclass writes these. Of other Keras objects, the constructor and the docstring say enough.
_BASES = {"Method", "Backbone", "ConvolutionalBackbone"}


def render() -> str:
    parts = ["# Python API", "`make docs` writes this page from the docstrings."]
    for suffix in MODULES:
        module = importlib.import_module(f"tf_equivariant{suffix}")
        parts += [f"## `{module.__name__}`", _text(module)]
        for name in module.__all__:
            thing = getattr(module, name)
            parts += [f"### `{name}`", _signature(name, thing), _text(thing)]
            if inspect.isclass(thing) and (name in _BASES or not hasattr(thing, "get_config")):
                for key, member in vars(thing).items():
                    if inspect.isfunction(member) and key[0] != "_" and member.__doc__:
                        parts += [f"#### `{name}.{key}`", _signature(key, member), _text(member)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _signature(name: str, thing: Any) -> str:
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(function):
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
    """Turns a docstring's sections into Markdown."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(thing.__doc__ or ""))
    text = re.sub(r"(?m)^ {4}(\w+): ", r"- `\1`: ", text.replace("Args:\n", ""))
    return re.sub(r"(?m)^(Returns|Raises):\n", r"**\1:**\n", re.sub(r"(?m)^ {4}", "", text))


if __name__ == "__main__":
    prepare_tensorflow()
    PAGE.write_text(render(), encoding="utf-8")
