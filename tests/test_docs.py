import importlib
import re

from docs import make_api
from tests.helpers import ROOT


def test_the_reference_is_current_and_every_public_name_has_a_docstring():
    assert make_api.PAGE.read_text("utf-8") == make_api.render(), "run `make docs`"
    for suffix in make_api.MODULES:
        module = importlib.import_module(f"tf_equivariant{suffix}")
        assert all(getattr(module, name).__doc__ for name in module.__all__), module


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, target, anchor)
