"""The base of the clients', the engine's and the model loader's errors."""


class StructgenError(Exception):
    """Catches a failure of `Client`, `AsyncClient` and `Engine` alike.

    `status` is the HTTP status that stands for the failure, or 0 if none does. `param` is the field at fault, if known.
    """

    status: int = 0
    param: str | None = None
