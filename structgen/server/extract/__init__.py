"""`POST /extract`: the Python client's extraction, run inside the server for callers in any language."""
