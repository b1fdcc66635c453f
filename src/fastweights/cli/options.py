"""A command's flags, derived from settings dataclasses; and the options that several commands share."""

import inspect
import json
import tomllib
from collections.abc import Callable, Collection, Iterator
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar, Union, get_args, get_origin

from typer import Argument, Context, Option

from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.common.options import (
    DEVICE_HELP,
    MEMORY_HELP,
    BackendName,
    CodeOptions,
    Flag,
    code_option,
    expand_home,
    flag_of,
    select_device,
)

if TYPE_CHECKING:
    from fastweights.models.user_code import UserCode

T = TypeVar("T")


class Given(dict[str, Any], Generic[T]):
    """Those fields of the dataclass `T` that the user gave. `typed` names the ones on the command line."""

    def __init__(self) -> None:
        self.typed: set[str] = set()


def with_options(but: Collection[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command a flag for each `option` (see `common.options`) of the dataclasses that it takes.

        @with_options()
        def train(out: Out, compute: Compute, chosen: Given[TrainingSettings]) -> None: ...

    `compute` arrives as an instance, and `chosen` as a dict of only the fields that were typed, or were in a
    recipe or a variable. Each value has been checked against its annotation, under its flag's name. A field
    that is itself such a dataclass adds its flags too. Fields named in `but` get none. The command's other
    parameters are Typer's as usual.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters
        parameters = {"context": _parameter("context", Context)}
        groups = {}
        for name, parameter in own.items():
            kind = parameter.annotation
            if is_dataclass(owner := get_args(kind)[0] if get_origin(kind) is Given else kind):
                groups[name] = owner
                parameters |= {each.name: each for each in _parameters(owner, but)}
            else:
                parameters[name] = _parameter(name, kind, parameter.default)

        @wraps(command)
        def run(**values: Any) -> None:
            arguments = {name: values[name] for name in own if name not in groups}
            for name, owner in groups.items():
                given = _given(owner, but, values)
                arguments[name] = owner(**given) if own[name].annotation is owner else given
            command(**arguments)

        run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return run

    return decorate


def _parameter(name: str, kind: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _key(owner: Any, field: Field[Any]) -> str:
    """A field's parameter. It is named after the flag, as two dataclasses may have fields of one name."""
    return flag_of(owner, field.name).replace("-", "_")


def _bare(kind: Any) -> Any:
    """An annotation without its range. Of a union, the first part."""
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind


def _parameters(owner: Any, but: Collection[str]) -> Iterator[inspect.Parameter]:
    """The fields of `owner`, as Typer wants them declared."""
    for field in (field for field in fields(owner) if field.name not in but):
        if (how := field.metadata.get(Flag)) is None:
            yield from _parameters(field.type, but) if is_dataclass(field.type) else ()
            continue
        kind, flag, metavar = _bare(field.type), how.flag or flag_of(owner, field.name), how.metavar
        default = inspect.Parameter.empty if field.default is MISSING else field.default
        if get_origin(kind) is Literal:
            metavar = metavar or "|".join(get_args(kind))
        if field.default_factory is not MISSING:
            default = None
        elif isinstance(default, tuple):
            default = ",".join(map(str, default))
        if get_origin(kind) in (list, dict):
            kind = list[str]
        elif how.parse or kind not in (bool, int, float, Path):
            kind = str
        elif kind is bool and default is not False and not how.flag:
            flag += f"/--no-{flag.removeprefix('--')}"
        shared: dict[str, Any] = {"help": how.help, "show_default": how.shown or True, "envvar": how.envvar}
        if flag.startswith("-"):
            declared = Option(flag, metavar=metavar, rich_help_panel=how.panel, **shared)
        else:
            declared = Argument(metavar=flag, **shared)
        yield _parameter(_key(owner, field), Annotated[kind | None, declared], default)


def _given(owner: Any, but: Collection[str], values: dict[str, Any]) -> Given[Any]:
    """The fields of `owner` that the user gave, from the `values` of all parameters."""
    context, given = values["context"], Given[Any]()
    for field in (field for field in fields(owner) if field.name not in but):
        if (how := field.metadata.get(Flag)) is None:
            if isinstance(field.type, type) and is_dataclass(field.type):
                given[field.name] = field.type(**_given(field.type, but, values))
            continue
        flag, key, container = flag_of(owner, field.name), _key(owner, field), get_origin(_bare(field.type))
        source = getattr(context.get_parameter_source(key), "name", "DEFAULT")
        if source == "DEFAULT" or values[key] in (None, [], ()):
            continue
        value = expand_home(values[key]) if how.path else values[key]
        if container is dict:  # What is typed adds to the recipe's.
            value = dict(
                how.parse(flag, text) for text in [*(context.default_map or {}).get(key, ()), *value]
            )
        elif how.parse:
            value = [how.parse(flag, text) for text in value] if container is list else how.parse(flag, value)
        check(field.type, **{flag: value})
        given[field.name] = value
        if source == "COMMANDLINE":
            given.typed.add(field.name)
    return given


_NOT_IN_RECIPES = ("--recipe", "--resume", "--accept-edits")


def _load_recipe(context: Context, file: Path | None) -> Path | None:
    """Makes the recipe's values the command's defaults, so that they are checked like typed ones."""
    if file is None:
        return None
    file = expand_home(file)
    try:
        recipe = tomllib.loads(Path(file).read_text("utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{file} does not exist; check the recipe's path") from None
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8 ({error}); fix the recipe") from None
    options = {
        parameter.opts[0].removeprefix("--"): parameter
        for parameter in context.command.params
        if parameter.opts[0].startswith("--") and parameter.opts[0] not in _NOT_IN_RECIPES
    }
    defaults = context.default_map = {}
    for key, value in recipe.items():
        if (parameter := options.get(key.replace("_", "-"))) is None:
            raise InputError(f"{file} has an unknown option {key!r}; choose from {', '.join(options)}")
        if isinstance(value, dict):
            value = [f"{name}={_as_typed(setting)}" for name, setting in value.items()]
        parts = list(map(_as_typed, value if isinstance(value, list) else [value]))
        if any("\0" in part for part in parts):
            raise InputError(f"{file} has a NUL character in {key!r}; remove it")
        if parts:
            defaults[str(parameter.name)] = parts if parameter.multiple else ",".join(parts)
    return file


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


# A TOML file of options, under the names that they are typed with. It wins over the defaults.
Recipe = Annotated[
    Path | None,
    Option(help="A TOML file of options. Those typed here win.", is_eager=True, callback=_load_recipe),
]
Out = Annotated[Path, Option(help="The folder for the results.", metavar="DIR", callback=expand_home)]
Encoding = Annotated[str, Option(help="The text's encoding.")]
Writes = Annotated[bool, Option(help="Whether the memory writes. --no-writes is the control.")]
Memory = Annotated[Path, Option(help="The memory's folder.", metavar="DIR", callback=expand_home)]
Backend = Annotated[BackendName, Option(help="How the memory runs. It does not change the model.")]
Device = Annotated[str, Option(help=DEVICE_HELP, metavar="NAME", callback=select_device)]


@dataclass(frozen=True, kw_only=True)
class Code(CodeOptions):
    """`--memory`, `--rule` and `--mixer`."""

    def load(self) -> "UserCode":
        """This imports torch."""
        from fastweights.models.user_code import UserCode

        return UserCode(self.memory, self.rule, self.mixers, flag_of(self, "memory"))


@dataclass(frozen=True, kw_only=True)
class ModelCode(Code):
    """The same, for the commands whose `--memory` is a reader's folder."""

    memory: str | None = code_option(None, MEMORY_HELP, flag="--model-memory")
