"""`POST /extract`: the Python client's extraction, run by the server's workers for callers in any language."""
