"""Sphinx's settings. `make docs` builds the manual as a site."""

project = html_title = "tunedb"
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
suppress_warnings = ["misc.highlighting_failure"]  # a Mermaid diagram is shown as its text
