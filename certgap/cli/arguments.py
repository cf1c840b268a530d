"""Preparing a command line for LightningCLI: config files, and the model that a checkpoint describes."""

import json
import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from certgap import lightning_modules
from certgap.errors import MAX_CONFIG_BYTES, InputError, one_line
from certgap.lightning_modules.checkpoint import description
from certgap.networks.weights import read_file
from certgap.tabular import read_text

MAX_CONFIG_VALUES = 1_000_000
#: Counts are often written like 1e5, which the parser would take for a fraction and refuse.
_POWER = re.compile(r"\d+[eE]\+?\d\d?$")


@dataclass(frozen=True)
class Arguments:
    """A command line with its configs inlined, and what its checkpoint holds."""

    line: list[str]
    checkpoint: Path | None = None
    #: The settings of the module, and of its `Network`, when it was trained.
    trained_with: dict[str, Any] = field(default_factory=dict)


def prepare(arguments: list[str]) -> Arguments:
    """Put the checkpoint's model first, so that configs and options override it and are never ignored."""
    command, line, checkpoint, has_model = arguments[0], [], None, False
    rest = iter(arguments[1:])
    for argument in rest:
        option, equals, value = argument.partition("=")
        if option not in ("--config", "-c", "--ckpt_path"):
            last = value if equals else argument
            line.append(argument.removesuffix(last) + str(int(float(last))) if _POWER.match(last) else argument)
            has_model |= option == "--model"
            continue
        if not (value := value if equals else next(rest, "")):
            raise InputError(f"{option} needs a path")
        if option == "--ckpt_path":
            checkpoint = value
            continue
        config = read_config(value)
        checkpoint, has_model = config.pop("ckpt_path", None) or checkpoint, has_model or "model" in config
        line.append(f"--config={yaml.safe_dump(config, sort_keys=False, default_flow_style=True, allow_unicode=True)}")
    if checkpoint is None:
        return Arguments([command, *line])

    path = Path(checkpoint).expanduser()
    content = read_file(path)
    entry, settings = description(content), dict(content.get("hyper_parameters", {}))
    # A checkpoint may name only our own classes: importing any other would run code of its choosing.
    ours = entry["module"] in lightning_modules.__all__
    if not (has_model or (ours and entry["network"])):
        raise InputError(
            f"{path} holds a network or module of your own: also give the --config that it was trained with"
        )
    if ours and command != "fit":
        network = {"network": {"class_path": "certgap.networks.Network", "init_args": entry["network"]}}
        model = {"class_path": entry["module"], "init_args": settings | (network if entry["network"] else {})}
        line.insert(0, f"--model={yaml.safe_dump(json.loads(json.dumps(model)), default_flow_style=True)}")
    return Arguments([command, *line, f"--ckpt_path={path}"], path, settings | (entry["network"] or {}))


def read_config(name: str) -> dict[str, Any]:
    """A YAML file by its path or, where there is no such file, one of the bundled configs by its name."""
    path = Path(name).expanduser()
    bundled = Path(str(files("certgap.configs"))) / f"{name.removesuffix('.yaml')}.yaml"
    if not path.is_file() and len(path.parts) == 1 and bundled.is_file():
        path = bundled
    try:
        config = yaml.load(read_text(path, MAX_CONFIG_BYTES), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"config {path} is not valid YAML: {one_line(error)}") from error
    if not isinstance(config, dict):
        raise InputError(f"config {path} must hold settings such as `model:` and `data:`")
    pending: list[Any] = [config]
    for _ in range(MAX_CONFIG_VALUES):  # aliases can make a small file expand without end
        if not pending:
            return config
        value = pending.pop()
        pending.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    raise InputError(f"config {path} holds more than the limit of {MAX_CONFIG_VALUES:,} values")


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where YAML loaders silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.YAMLError(f"the key {key.value!r} is given twice, again on line {key.start_mark.line + 1}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("!power", _POWER, list("0123456789"))
_Loader.add_constructor("!power", lambda _, node: int(float(node.value)))
