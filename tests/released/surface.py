"""Lists what a program can depend on: names, signatures, flags, routes and request fields.

With a release first on the path, `python -P tests/released/surface.py > tests/released/surface.json` records it.
"""

import argparse
import importlib
import inspect
import json
import re
from typing import get_args, get_type_hints

from starlette.routing import Match

from structgen.server.app import create_app
from structgen.server.config import ServerConfig

# None stands for the module's `__all__`. The others are the imports that the manual and the examples show.
MODULES = {
    "structgen": None,
    "structgen_grammars": None,
    "structgen_kernels": None,
    "structgen.engine.errors": None,
    "structgen.models": None,
    "structgen.ray_data": ["extract_dataset", "ray_cluster"],
    "structgen_grammars.check": ["check_schema", "find_rejection", "fuzz"],
}
UNDESCRIBED_ROUTES = ["GET /", "GET /docs", "GET /openapi.json", "HEAD /health", "HEAD /ready"]
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__iter__", "__len__"}


def surface():
    """Lists of words by heading. Under a heading that ends in "()" they are parameters, in order."""
    return dict(sorted([*_python_names(), *_flags(), *_routes()]))


def _python_names():
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        yield path, list(names or module.__all__)
        for name in names or module.__all__:
            value = getattr(module, name)
            if getattr(value, "__module__", "").partition(".")[0] != path.partition(".")[0]:
                continue  # A constant, or another package's and listed there.
            if inspect.isclass(value):
                yield from _members(f"{path}.{name}", value)
            elif callable(value):
                yield f"{path}.{name}()", _parameters(value)


def _members(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("structgen")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names |= {name for base in ours for name in re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(base))}
    if inspect.isfunction(kind.__init__):
        yield f"{path}()", _parameters(kind.__init__)
    public = sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)
    bases = [base.__name__ for base in kind.__mro__[1:-1] if issubclass(kind, Exception) and base.__name__[0] != "_"]
    if public or bases:
        yield path, public + [f"extends {base}" for base in bases if base not in ("Exception", "BaseException")]
    for name in public:
        if inspect.isroutine(method := getattr(kind, name, None)) and callable(method) and name not in PROTOCOLS:
            yield f"{path}.{name}()", _parameters(method)


def _parameters(function):
    """As in the source, without `self`. A TypedDict of options is spelt out."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind >= parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if parameter.kind is parameter.VAR_KEYWORD and "Unpack" in str(parameter.annotation):
            (options,) = get_args(get_type_hints(inspect.unwrap(function))[parameter.name])
            words += [f"{name}=..." for name in options.__annotations__]
        if parameter.name != "self":
            words.append(str(parameter.replace(annotation=parameter.empty)))
    return words


def _flags():
    for command in ("serve", "extract", "check"):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"structgen.cli.{command}").add_arguments(parser)
        words = [word for action in parser._actions for word in action.option_strings]
        words += [f"{act.option_strings[0]} {choice}" for act in parser._actions for choice in act.choices or ()]
        yield f"structgen {command}", sorted(words)


def _routes():
    app = create_app(None, ServerConfig())
    description = app.openapi()
    schemas = description["components"]["schemas"]
    for path, operations in description["paths"].items():
        words = {method.upper() for method in operations}
        for operation in operations.values():
            words |= {f"?{parameter['name']}" for parameter in operation.get("parameters", ())}
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                words |= set(_fields(body["schema"], schemas))
        yield path, sorted(words)
    yield "routes outside OpenAPI", [line for line in UNDESCRIBED_ROUTES if _is_routed(app, *line.split())]


def _is_routed(app, method, path):
    scope = {"type": "http", "method": method, "path": path, "headers": []}
    return any(route.matches(scope)[0] is Match.FULL for route in app.routes)


def _fields(schema, schemas, prefix=""):
    """Dotted names, through lists and unions."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    for name, member in schema.get("properties", {}).items():
        yield prefix + name
        yield from _fields(member, schemas, f"{prefix}{name}.")
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])):
        yield from _fields(part, schemas, prefix)


if __name__ == "__main__":
    lines = []
    for heading, words in surface().items():
        rows = [""]
        for word in map(json.dumps, words):
            if len(rows[-1]) + len(word) + (len(heading) if len(rows) == 1 else 0) > 110:
                rows.append("")
            rows[-1] += f"{word}, "
        lines.append(f'"{heading}": [' + "\n    ".join(map(str.rstrip, rows)).removesuffix(",") + "]")
    print("{\n" + ",\n".join(lines) + "\n}")
