"""Devices, sessions, the cache and safe files: all that the components share below the graph."""

INSTALL_LAB = (
    "In a checkout, run: pip install '.[lab]'. Anywhere else: pip install jupyterlab ipywidgets matplotlib pygraphviz"
)
