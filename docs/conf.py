project = "dask-oarnight"
author = "the dask-oarnight contributors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
html_theme_options = {"page_width": "1100px"}
