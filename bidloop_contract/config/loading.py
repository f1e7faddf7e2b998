"""Reading a config file, with errors that name the key and say what to do."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from bidloop_contract.errors import InputError

_Config = TypeVar("_Config", bound=BaseModel)


def read_tables(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: the config cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the config is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: the config is not valid TOML: {error}.") from None


def check_tables(
    schema: type[_Config], tables: Mapping[str, Any], folder: Path, name: str
) -> _Config:
    """Validators find `folder`, which paths are relative to, in their context."""
    try:
        return schema.model_validate(tables, context={"folder": folder})
    except ValidationError as error:
        problems = (f"{name}: {_explain(schema, problem)}" for problem in error.errors())
        raise InputError("\n".join(problems)) from None


def _explain(schema: type[BaseModel], problem: ErrorDetails) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str)]
    if problem["type"] == "extra_forbidden":
        *tables, key = path
        known = list(_section_at(schema, tables).model_fields)
        close = difflib.get_close_matches(key, known, n=1)
        hint = f'Did you mean "{close[0]}"?' if close else f"Known keys: {', '.join(known)}."
        where = f" under [{'.'.join(tables)}]" if tables else ""
        return f'unknown key "{key}"{where}. {hint}'
    message = problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if not path:
        return message
    return " ".join([f"[{path[0]}]", *path[1:]]) + f": {message}"


def _section_at(section: type[BaseModel], tables: list[str]) -> type[BaseModel]:
    for table in tables:
        if field := section.model_fields.get(table):
            choices = (field.annotation, *get_args(field.annotation))
            inner = (c for c in choices if isinstance(c, type) and issubclass(c, BaseModel))
            section = next(inner, section)
    return section
