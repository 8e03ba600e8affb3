"""The refusal of a stop string or pattern."""


class StopPatternError(ValueError):
    """`param` is the parameter at fault: "stop" or "stop_regex"."""

    def __init__(self, message: str, param: str = "stop_regex") -> None:
        super().__init__(message)
        self.param = param
