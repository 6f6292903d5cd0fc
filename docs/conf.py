"""Sphinx's settings for the manual, which scripts/docs builds."""

import re

project = html_title = "shmreplay"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
smartquotes = False  # the docstrings quote strings
default_role = "py:obj"  # `name` is code, and a link if it is a public name
add_module_names = False  # the modules that define the names are private
toc_object_entries_show_parents = "hide"

# A class shows what it inherits, except from TableHandle, whose calls have a page of their own.
autodoc_default_options = {"members": True, "inherited-members": "TableHandle"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]  # which allows "one, two: ..."

HIDDEN_COLON = "\N{RATIO}"


def skip_foreign(app, what, name, member, skip, options):
    """Leaves out the members that come from other libraries' base classes."""
    function = getattr(member, "fget", member)
    is_ours = str(getattr(function, "__module__", "")).startswith("shmreplay")
    return None if is_ours else True


def allow_plurals(app, what, name, thing, options, lines):
    """Docstrings write `Spec`s, where reStructuredText needs an escaped space before the s."""

    def separate(code):
        return f"{code[1]}\\ {code[2]}" if code[2] else code[1]

    lines[:] = re.sub(r"(`[^`]+`)(\w?)", separate, "\n".join(lines)).split("\n")


def hide_colons(app, what, name, thing, options, lines):
    """Napoleon takes what precedes a colon in a property or a result for a type. Ours have none."""
    for number, line in enumerate(lines):
        if what == "property" or (number and lines[number - 1] in ("Returns:", "Yields:")):
            lines[number] = line.replace(":", HIDDEN_COLON)


def show_colons(app, what, name, thing, options, lines):
    lines[:] = [line.replace(HIDDEN_COLON, ":") for line in lines]


def setup(app):
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("autodoc-process-docstring", hide_colons, priority=0)  # before napoleon
    app.connect("autodoc-process-docstring", show_colons)
    app.connect("autodoc-process-docstring", allow_plurals)
