"""Sphinx's settings for the book. Building it and reading it need no network."""

project = html_title = "spdlib"
author = ""
extensions = ["myst_nb", "sphinx-mathjax-offline"]
include_patterns = ["index.md", "notebooks/*", "docs/*", "figures/**", "data/published/*"]
nb_execution_mode = "off"  # make has executed the notebooks.
nb_merge_streams = True
# Notebook 11 gives its summary to scripts as JSON, which a page need not show.
suppress_warnings = ["mystnb.unknown_mime_type"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

html_theme = "sphinx_book_theme"
html_theme_options = {
    "use_download_button": False,
    "footer_content_items": [],
    "navbar_persistent": [],
}
html_context = {"default_mode": "light"}  # The figures have white backgrounds.
html_static_path = ["style.css", "search.js"]
html_css_files = ["style.css"]
html_js_files = ["search.js"]
html_copy_source = False
