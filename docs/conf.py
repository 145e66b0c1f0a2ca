project = "torchkme"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
napoleon_custom_sections = ["Shape"]
napoleon_use_ivar = True
autodoc_default_options = {"inherited-members": "Module,tuple,BaseException"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
