"""Everything that a user's program can be written against, one line for each name or parameter.

`python -m tests.compatibility.surface` adds what is new to `surface.txt`.
"""

import enum
import inspect
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).with_name("surface.txt")
MODULES = [
    "",
    ".operators",
    ".sensors",
    ".triggers",
    ".hooks",
    ".testing",
    ".testing.cloud_batch",
    ".backends.base",
]


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("airflow_jobgrid")


def _parameters(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"{position}: " if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        is_plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = (
            "" if parameter.default is parameter.empty else f"={parameter.default!r}" if is_plain else "=..."
        )
        if parameter.name not in {"self", "cls"} and not parameter.name.startswith("_"):
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
            yield f"{name}({place}{stars}{parameter.name}{default})"


def _members(name, kind):
    yield name
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name}" for member in kind)
        return
    yield from (f"{name}.{field}" for field in getattr(kind, "_fields", ()))
    own = [base for base in kind.__mro__ if _is_ours(base)]
    for base in (base for base in own if "__init__" in vars(base)):
        yield from (lines := list(_parameters(name, base.__init__)))
        if not lines[-1].endswith("**kwargs)"):
            break
    for base in own if name.endswith(("Hook", "Backend", "BackendConfig", "StandIn")) else ():
        for member, value in vars(base).items():
            if inspect.isfunction(value) and member[0] != "_" and base.__name__ != "Value":
                yield from _parameters(f"{name}.{member}", value)


def _python():
    from airflow_jobgrid.decorators import JobFunction, jobgrid_task

    yield from _parameters("@task.jobgrid", jobgrid_task)
    yield from _parameters("@task.jobgrid.array", JobFunction.array)
    seen = set()
    for suffix in MODULES:
        module = import_module(f"airflow_jobgrid{suffix}")
        for name in module.__all__:
            thing, label = getattr(module, name), f"{suffix[1:]}.{name}".lstrip(".")
            if thing in seen or not callable(thing):
                yield label
            else:
                yield from (_members if inspect.isclass(thing) else _parameters)(label, thing)
            seen.add(thing)


def _commands_and_settings():
    from airflow_jobgrid.cli.definition import get_commands
    from airflow_jobgrid.provider import OPTIONS

    yield from (f"[jobgrid] {option}" for option in OPTIONS)
    for command in get_commands()[0].subcommands:
        for argument in command.args:
            if argument.kwargs.get("help") != "==SUPPRESS==":
                yield from (f"airflow jobgrid {command.name} {flag}" for flag in argument.flags)


def _routes():
    from airflow_jobgrid.web.app import app

    description = app.openapi()
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {part['name']}" for part in operation.get("parameters", ()))
    for name, schema in description["components"]["schemas"].items():
        yield from (f"JSON {name}.{field}" for field in schema.get("properties", ()))


def surface():
    return {*_python(), *_commands_and_settings(), *_routes()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
