"""Sphinx's settings for the manual, which scripts/docs builds."""

import re

project = html_title = "shmreplay"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "py:obj"  # `name` is code, and a link if it is a public name
add_module_names = False  # the modules that define the names are private
toc_object_entries_show_parents = "hide"

# A class shows what it inherits, except from TableHandle, whose calls have a page of their own.
autodoc_default_options = {"members": True, "inherited-members": "TableHandle"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]  # which allows "one, two: ..."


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


def keep_colons(app, what, name, thing, options, lines):
    """Napoleon takes what precedes a property's first colon for its type, so give it none."""
    if what == "property" and lines:
        lines[0] = f": {lines[0]}"


def setup(app):
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("autodoc-process-docstring", keep_colons, priority=0)
    app.connect("autodoc-process-docstring", allow_plurals)
