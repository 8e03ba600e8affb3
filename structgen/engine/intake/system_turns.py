"""For templates that know only one system message, at the start, or none."""

from structgen.engine.wire.requests import ImagePart, Message, TextPart

SYSTEM_ROLES = ("system", "developer")


def with_system_turns_joined(messages: list[Message], *, keeps_first: bool) -> list[Message]:
    """Each joins a user's turn beside it, or else becomes one. With `keeps_first`, those at the start are one turn."""
    runs: list[list[Message]] = []
    roles: list[str] = []
    for message in messages:
        is_system = message.role in SYSTEM_ROLES
        if is_system and roles in (["system"], ["developer"]):
            runs[-1].append(message)
            continue
        role = "user" if is_system and (runs or not keeps_first) else message.role
        if role == "user" and roles[-1:] == ["user"] and (is_system or runs[-1][-1].role in SYSTEM_ROLES):
            runs[-1].append(message)
        else:
            runs.append([message])
            roles.append(role)
    return [_joined(run, role) for run, role in zip(runs, roles, strict=True)]


def _joined(run: list[Message], role: str) -> Message:
    if len(run) == 1:
        return run[0].model_copy(update={"role": role})
    if all(isinstance(message.content, str) for message in run):
        return run[0].model_copy(update={"role": role, "content": "\n\n".join(one.texts()[0] for one in run)})
    parts: list[TextPart | ImagePart] = []
    for message in run:
        parts += [*([TextPart(type="text", text="\n")] if parts else []), *message.parts()]
    return run[0].model_copy(update={"role": role, "content": parts})
