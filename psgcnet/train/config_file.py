"""Training settings as a TOML file."""

import difflib
import json
import os
import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args, get_type_hints

from psgcnet.errors import InputError, MissingFileError, ParameterError
from psgcnet.train.settings import Settings

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "quoted text"}


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return keyword arguments for `Settings`. Keys ignore letter case, and may have hyphens."""
    path = Path(path)
    if not path.is_file():
        raise MissingFileError("no such file", "check `config`", path=path)
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        remedy = "save it as UTF-8, with lines such as: steps = 2000"
        raise InputError(f"not TOML ({error})", remedy, path=path) from error

    types = {name: (get_args(hint) or [hint])[0] for name, hint in get_type_hints(Settings).items()}
    values = {}
    for key, value in content.items():
        name = key.lower().replace("-", "_")
        if name not in types:
            matches = difflib.get_close_matches(name, types, n=1)
            remedy = f"did you mean {matches[0]}?" if matches else "see 'psgcnet train --help'"
            raise InputError(f"{key!r} is not a training setting", remedy, path=path)
        if name in values:
            raise InputError(f"sets {name} twice", "remove one", path=path)
        if types[name] is float and type(value) is int:
            value = float(value)
        if type(value) is not types[name]:
            cause = f"{key} must be {_TYPE_NAMES[types[name]]}, got {value!r:.60}"
            raise InputError(cause, path=path)
        values[name] = value
    try:
        Settings(**values)
    except ParameterError as error:
        raise InputError(error.cause.replace("`", ""), error.remedy, path=path) from error
    return values


def format_config(settings: Settings) -> str:
    """TOML has no null, so unset values are omitted. Its other scalars are written as in JSON."""
    values = {name: value for name, value in asdict(settings).items() if value is not None}
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
    return "\n".join(lines).replace("\x7f", r"\u007f") + "\n"
