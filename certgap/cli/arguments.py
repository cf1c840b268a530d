"""Preparing a command line for LightningCLI: config files, and the model that a checkpoint describes."""

import json
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from certgap import lightning_modules
from certgap.cli import values
from certgap.errors import MAX_CONFIG_BYTES, InputError, one_line
from certgap.lightning_modules.checkpoint import description, trained_on
from certgap.lightning_modules.trained_on import TrainedOn
from certgap.networks.specs import as_config
from certgap.networks.weights import read_file
from certgap.tabular import read_text

MAX_CONFIG_VALUES = 1_000_000


@dataclass(frozen=True)
class Arguments:
    """A command line with its configs inlined, and what its checkpoint holds."""

    line: list[str]
    checkpoint: Path | None = None
    #: The name of the module's class and its settings, when it was trained.
    module: str | None = None
    trained_with: dict[str, Any] = field(default_factory=dict)
    trained_on: TrainedOn | None = None
    #: The names of the data module's settings that the user has given.
    data_given: frozenset[str] = frozenset()


def prepare(arguments: list[str]) -> Arguments:
    """Put the checkpoint's model first, so that configs and options override it and are never ignored."""
    command, line, checkpoint, has_model = arguments[0], [], None, False
    data_given: set[str] = set()
    rest = iter(arguments[1:])
    for argument in rest:
        option, equals, value = argument.partition("=")
        if option not in ("--config", "-c", "--ckpt_path"):
            line.append(argument)
            data_given |= {option.rpartition(".")[2]} if option.startswith("--data.") else set()
            has_model |= option == "--model"
            continue
        if not (value := value if equals else next(rest, "")):
            raise InputError(f"{option} needs a path")
        if option == "--ckpt_path":
            checkpoint = value
            continue
        config = read_config(value)
        checkpoint, has_model = config.pop("ckpt_path", None) or checkpoint, has_model or "model" in config
        line.append(f"--config={values.dump(config)}")
        data = config.get("data")
        if isinstance(data, dict) and isinstance(data := data.get("init_args", data), dict):
            data_given |= data.keys()
    if checkpoint is None:
        return Arguments([command, *line])

    path = Path(str(checkpoint)).expanduser()
    content = read_file(path)
    entry, settings = description(content), dict(content.get("hyper_parameters", {}))
    # A checkpoint may name only our own classes: importing any other would run code of its choosing.
    ours = entry["module"] in lightning_modules.__all__
    if not (has_model or (ours and entry["network"])):
        raise InputError(
            f"{path} holds a network or module of your own: also give the --config that it was trained with"
        )
    if ours and command != "fit":
        network = {"network": as_config(entry["network"])} if entry["network"] else {}
        model = {"class_path": entry["module"], "init_args": settings | network}
        line.insert(0, f"--model={values.dump(json.loads(json.dumps(model)))}")
    line = [command, *line, f"--ckpt_path={path}"]
    return Arguments(line, path, entry["module"], settings, trained_on(entry), frozenset(data_given))


def read_config(name: str) -> dict[str, Any]:
    """A YAML file by its path or, where there is no such file, one of the bundled configs by its name."""
    path = Path(name).expanduser()
    bundled = Path(str(files("certgap.configs"))) / f"{name.removesuffix('.yaml')}.yaml"
    if not path.is_file() and len(path.parts) == 1 and bundled.is_file():
        path = bundled
    try:
        config = yaml.load(read_text(path, MAX_CONFIG_BYTES), values.Loader)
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
