"""Sphinx configuration for `make docs`. The source directory is the repository, as the manual links to its README."""

import facewarp

project = "facewarp"
release = facewarp.__version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "python/facewarp/models/README.md"]
exclude_patterns = [".*", "build", "data", "samples", "target"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
default_role = "literal"
# scikit-learn generates the excluded method, and its docstring links into that manual.
autodoc_default_options = {"members": True, "imported-members": True, "exclude-members": "set_score_request"}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # the docstrings give types with shapes and units
autodoc_inherit_docstrings = False
napoleon_custom_sections = [("Attributes", "params_style")]  # or each would be a second definition, or a link

html_theme = "furo"
html_show_copyright = False
