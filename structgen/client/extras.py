"""What to install, where the light wheel, `structgen-client`, lacks something."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from structgen.client.errors import InputError


class NotInstalledError(InputError, ImportError):
    """Something is not installed. The message is one line, and says what to install."""


@contextmanager
def needing(purpose: str) -> Iterator[None]:
    """Put around an import that a light install may lack: `with needing("reading a PDF"): import pypdfium2`."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "a package").partition(".")[0]
        if find_spec("structgen.engine"):
            lack, command = f"{missing}, which is not installed", "pip install ."
        elif missing.startswith("structgen"):
            lack = "the whole of structgen, and only its client is installed"
            command = "pip uninstall structgen-client && pip install ."
        else:
            lack, command = f"{missing}, which is not installed", 'pip install "./light[files]"'
        raise NotInstalledError(f"{purpose} needs {lack}. In a clone of structgen, run: {command}") from None
