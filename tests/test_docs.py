import importlib
import re
import shlex

import pytest

from docs import make_api
from tests.helpers import ROOT
from tf_equivariant import commands
from tf_equivariant.commands import train

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_reference_is_current_and_every_public_name_has_a_docstring():
    assert make_api.PAGE.read_text("utf-8") == make_api.render(), "run `make docs`"
    for suffix in make_api.MODULES:
        module = importlib.import_module(f"tf_equivariant{suffix}")
        assert all(getattr(module, name).__doc__ for name in module.__all__), module


def test_a_docstrings_example_becomes_a_code_block():
    def function():
        """Returns the shape.

        Args:
            images: An array
                of images.

        Returns:
            The shape, if one
            exists: else None.

        Example:
            >>> for side in 1, 2:
            ...     print(f"side: {side}")
            side: 1
            side: 2
        """

    assert make_api._text(function) == (
        "Returns the shape.\n\n- `images`: An array of images.\n\n"
        "**Returns:**\nThe shape, if one\nexists: else None.\n\n**Example:**\n\n```pycon\n"
        '>>> for side in 1, 2:\n...     print(f"side: {side}")\nside: 1\nside: 2\n```'
    )


@pytest.mark.slow
def test_the_examples_in_your_own_keras_code_run():
    program = "\n".join(
        re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/keras.md").read_text("utf-8"))
    )
    names = {}
    exec(compile(program, "keras.md", "exec"), names)
    first, *_, last = names["history"].history["loss"]
    assert last < 0.8 * first
    assert names["segmenter"].output_shape == (None, 64, 64, 2)


class Parsed(BaseException):
    """Ends a command once its flags have been accepted."""


def test_every_command_in_a_code_block_parses(monkeypatch, tmp_path):
    def stop():
        raise Parsed

    for module in commands, train:
        monkeypatch.setattr(module, "status_line", stop)
    (tmp_path / "empty.json").write_text("{}")
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    text = re.sub(r"--config \S+", "--config empty.json", text)
    lines = re.findall(r"(?m)^(?:tf-equivariant|python -m trainers\.(\w+)) (.*)", text)
    assert lines
    for trainer, line in lines:
        words = shlex.split(line, comments=True)
        with pytest.raises(Parsed):
            if trainer == "tune":
                train.tuner_main(None, words)
            elif trainer:
                train.trainer_main(trainer, argv=words)
            else:
                commands.main(words)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, target, anchor)
