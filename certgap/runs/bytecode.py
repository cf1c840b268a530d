"""What a function's compiled code does, and which names it reads and changes."""

import dis
import hashlib
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

#: The methods by which code keeps a log or a cache in a container. Not `add`: a tensor's changes nothing.
_MUTATORS = frozenset({"append", "clear", "extend", "insert", "pop", "setdefault", "update"})
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_VARIABLE_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


@dataclass(frozen=True)
class Names:
    """The names in a function, and in the functions that it defines."""

    attributes: frozenset[str]
    variables: frozenset[str]
    #: Assigned to, or changed in place.
    changed: frozenset[str]
    #: Modules, with a leading dot for each level of a relative import.
    imports: frozenset[str]


def digest(code: CodeType, docstring: str | None = None) -> str:
    """A hash that comments, layout, the docstring and the file's place do not change."""

    def text(constant: object) -> str:
        if isinstance(constant, CodeType):
            return digest(constant)
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    constants = [text(None if constant is docstring else constant) for constant in code.co_consts]
    parts = (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@lru_cache(maxsize=4096)
def names(code: CodeType) -> Names:
    """A text constant counts as an attribute, since `getattr` may be given it."""
    attributes: set[str] = set()
    variables: set[str] = set()
    changed: set[str] = set()
    imports: set[str] = set()
    # `a.b[i] = x` and `a.b.append(x)` start where `a.b` does, so that place tells which name they change.
    read_at: dict[object, str] = {}
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for number, step in enumerate(instructions):
        place = step.positions and (step.positions.lineno, step.positions.col_offset)
        is_read = step.opname in _ATTRIBUTE_READS
        if (step.opname == "STORE_SUBSCR" or (is_read and step.argval in _MUTATORS)) and place in read_at:
            changed.add(read_at[place])
        if is_read or step.opname in _VARIABLE_READS:
            (attributes if is_read else variables).add(step.argval)
            read_at[place] = step.argval
        elif step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            changed.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.add("." * instructions[number - 2].argval + step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names(constant)
            attributes |= inner.attributes
            variables |= inner.variables
            changed |= inner.changed
            imports |= inner.imports
        elif isinstance(constant, str) and constant.isidentifier():
            attributes.add(constant)
    changed -= set(code.co_cellvars)  # its own local variables
    return Names(*map(frozenset, (attributes, variables, changed, imports)))
