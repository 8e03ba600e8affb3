"""One log format for a server's processes."""

import logging


def log_to_stderr(level: int) -> None:
    """Show structgen's records from `level` up, and other libraries' from warnings up."""
    logging.basicConfig(level=max(level, logging.WARNING), format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("structgen").setLevel(level)
