"""Keeping secrets out of the paths and command lines that a run records, since its folder is made to be shared."""

import os
import re
import shlex
from collections.abc import Sequence

HIDDEN = "***"
_SECRET = r"(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|auth(?:orization)?)(?![a-z])"
#: A shorter value of a variable, such as `1` or `false`, is a switch.
SHORTEST_SECRET = 6


def redacted(text: str) -> str:
    """Text without a URL's user, password and query, or the value of a variable that is named like a secret."""
    secrets = (value for name, value in os.environ.items() if re.search(_SECRET, name, re.IGNORECASE))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= SHORTEST_SECRET else text
    text = re.sub(r"(?<=://)[^/\s]*@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^?\s]*\?)[^\s'\"}]+", rf"\1{HIDDEN}", text)


def command_line(arguments: Sequence[str]) -> str:
    """Arguments as a shell reads them, also without the value of an option that names a secret or holds one's name."""
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        option, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
        name = option or (before if before.startswith("--") and "=" not in before else "")
        if value and re.search(rf"{_SECRET}\w*['\"]?\s*[:=]", f"{name}={value}", re.IGNORECASE):
            value = HIDDEN
        shown.append(option + equals + redacted(value))
    return shlex.join(shown)
