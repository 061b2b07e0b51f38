"""Sphinx's settings for `make docs`. Neither the build nor the site uses the network."""

import html
import inspect
import io
from typing import Any

from docutils import nodes
from matplotlib.figure import Figure
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode
from sphinx.writers.html5 import HTML5Translator

import ctrlfast

project = "ctrlfast"
release = ctrlfast.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autosummary", "sphinxarg.ext"]
templates_path = ["_templates"]
nitpicky = True
# numpydoc links an attribute that is a property, though the list of attributes is its only entry.
nitpick_ignore_regex = [("py:obj", r"[a-z_]+")]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # it would turn the -- of a flag into a dash

autodoc_typehints = "none"  # the docstrings give types with their shapes
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"ctrlfast {release}"
html_math_renderer = "svg"
html_show_copyright = False
html_copy_source = False


def draw_formula(writer: HTML5Translator, node: nodes.Element) -> None:
    """Draw a formula as outlines, which need no script or font and take the text's colour."""
    latex, figure, image = " ".join(node.astext().split()), Figure(), io.StringIO()
    figure.text(0, 0, f"${latex}$", size=14, math_fontfamily="cm")
    figure.savefig(image, format="svg", bbox_inches="tight", pad_inches=0.02, transparent=True)
    svg = image.getvalue().partition("<svg")[2]
    tag = "p" if isinstance(node, nodes.math_block) else "span"
    writer.body.append(
        f'<{tag} style="text-align: center"><svg role="img" aria-label="{html.escape(latex)}" '
        f'style="fill: currentColor; max-width: 100%; vertical-align: middle"{svg}</{tag}>'
    )
    raise nodes.SkipNode


def skip_member(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Leave out what scikit-learn and PyTorch define, and what a class lists under Attributes."""
    own = inspect.isfunction(member) and member.__module__.startswith("ctrlfast")
    return None if own and name != "extra_repr" else True


def link_names(app: Sphinx, tree: nodes.document, page: str) -> None:
    """Link each public name that is set as code to its page of the reference."""
    objects = app.env.domains.python_domain.objects
    for code in list(tree.findall(nodes.literal)):
        name = code.astext().partition("(")[0].removeprefix("cf.").removeprefix("ctrlfast.")
        found = objects.get(f"ctrlfast.{name}") or objects.get(f"ctrlfast.torch.{name}")
        # A bare word such as `check` may as well be a command, or another library's function.
        is_word = code.astext().isalpha() and code.astext().islower()
        if found and not is_word and not isinstance(code.parent, nodes.reference):
            link = make_refnode(app.builder, page, found.docname, found.node_id, code.deepcopy())
            code.replace_self(link)


def unlink_help(app: Sphinx, tree: nodes.document) -> None:
    """The command's help is plain text, in which FILE:NAME is no address."""
    for link in list(tree.findall(nodes.reference)):
        if link.get("refuri", "").startswith("FILE:"):
            link.replace_self(nodes.Text(link.astext()))


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("svg", (draw_formula, None), (draw_formula, None))
    app.connect("autodoc-skip-member", skip_member)
    app.connect("doctree-read", unlink_help)
    app.connect("doctree-resolved", link_names)
