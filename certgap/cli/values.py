"""Reading a value by the type of its setting: `3e4` is a count or a folder's name, and `8/255` is a number."""

import re
from collections.abc import Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

import yaml
from jsonargparse import Namespace, get_loader, set_dumper, set_loader
from jsonargparse.typing import register_type

#: The parser's mode, in which it reads YAML with `Loader`.
MODE = "certgap"
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
#: YAML itself takes 1e-3 and 1.5e3 for text.
_POWER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Spelt:
    """A number from YAML that remembers its text, in case its setting is a name."""

    text: str


class _SpeltInt(_Spelt, int): ...


class _SpeltFloat(_Spelt, float): ...


class Loader(yaml.SafeLoader):
    """Keeps the spelling of numbers. Refuses a key that is given twice, where YAML loaders silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.YAMLError(f"the key {key.value!r} is given twice, again on line {key.start_mark.line + 1}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_int(node) if node.tag == _INT else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        spelt = _SpeltInt(number) if node.tag == _INT else _SpeltFloat(number)
        spelt.text = node.value
        return spelt


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `Loader` would take for a number."""


def dump(value: object) -> str:
    """YAML that the parser reads back as `value`."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=True, allow_unicode=True)


def plain(value: Any) -> Any:
    """Parsed settings with plain numbers, also where no type has told how to read one."""
    if isinstance(value, Namespace):
        return Namespace(**plain(vars(value)))
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(plain, value))
    return (int(value) if isinstance(value, int) else float(value)) if isinstance(value, _Spelt) else value  # type: ignore[arg-type]


class Count:
    """An int, which may be written like 1.5e3."""


class Number:
    """A float, which may be written like 8/255."""


class CountOrShare:
    """An int or a float, as it is spelt. To Lightning, 1 batch is not 1.0 of them."""


class Digits:
    """A name that YAML has taken for a number."""


def lenient(hint: Any) -> Any:
    """A setting's type, with `Count` for int and `Number` for float, and `Digits` beside str."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        numeric = int in parts or float in parts
        if int in parts and float in parts:  # Python caches a union whatever its order, so neither can be tried first
            parts = (CountOrShare, *(part for part in parts if part not in (int, float)))
        return Union[tuple(part if part is str and numeric else lenient(part) for part in parts)]  # noqa: UP007
    if origin in (list, tuple, Sequence) and parts:
        return origin[tuple(map(lenient, parts))]
    return Count if hint is int else Number if hint is float else str | Digits if hint is str else hint


def _numeric(value: object) -> float:
    """The int or float that a value spells."""
    if isinstance(value, str):
        top, slash, bottom = value.partition("/")
        try:
            if slash:
                return float(top) / float(bottom)
            value = int(value) if value.isdecimal() else float(value) if value == "inf" else yaml.load(value, Loader)
        except (ValueError, ZeroDivisionError, yaml.YAMLError):
            pass
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"expected a number, not {value!r}")
    return plain(value)


def _count(value: object) -> int:
    if isinstance(number := _numeric(value), float) and not number.is_integer():
        raise ValueError(f"expected a whole number, not {value!r}")
    return int(number)


def _count_or_share(value: object) -> float:
    number = _numeric(value)
    return int(number) if number > 1 and float(number).is_integer() else number


def _digits(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"expected text, not {value!r}: put it in quotes")
    return value.text if isinstance(value, _Spelt) else str(value)


def _load(text: str) -> Any:
    value = get_loader("yaml")(text)  # which knows that `{epoch}` is a file name, and limits aliases
    return yaml.load(text, Loader) if isinstance(value, dict | list) else value


for _resolver in (Loader, _Dumper):
    _resolver.add_implicit_resolver(_FLOAT, _POWER, list("-+.0123456789"))
for _tag, _kind in ((_INT, _SpeltInt), (_FLOAT, _SpeltFloat)):
    Loader.add_constructor(_tag, Loader.construct_number)
    for _dumper in (_Dumper, yaml.SafeDumper):
        _dumper.add_representer(_kind, lambda dumper, number, tag=_tag: dumper.represent_scalar(tag, number.text))
Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
set_loader(MODE, _load, exceptions=(yaml.YAMLError,))
set_dumper(MODE, lambda value: yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True))
register_type(Count, _count, _count, type_check=lambda value, _: type(value) is int)
register_type(Number, _numeric, lambda value: float(_numeric(value)), type_check=lambda value, _: type(value) is float)
register_type(CountOrShare, _count_or_share, _count_or_share, type_check=lambda value, _: type(value) is int)
register_type(Digits, _digits, _digits, type_check=lambda *_: False)
