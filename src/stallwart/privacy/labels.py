"""Tells from the name of a variable, option or field whether its value is a secret."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"password|passwd|passphrase|secret(?:s|key)?$|(?:api|access|auth|private)(?:key|token)s?$")
_SECRET = {"auth", "authorization", "cookie", "cookies", "credential", "credentials", "creds", "jwt", "webhook"}
_SECRET_IN_VARIABLES = {"dsn", "key", "pass", "pat", "pw", "pwd"}
_SECRET_AFTER = {
    "key": "access account api app auth client consumer deploy encryption licence license master private secret"
    " service shared sign signing ssh storage subscription wandb",
    "keys": "access api private secret",
    "pass": "admin db ftp http mail proxy redis smtp ssh user",
    "pwd": "admin db proxy user",
    "signature": "access amz goog",
    "string": "conn connection",
    "tokens": "access api auth",
    "url": "hook webhook",
}
_ABOUT_A_SECRET = {"dir", "enabled", "env", "file", "length", "manager", "name", "path", "sock", "type", "url"}
_OF_A_MODEL = {
    "audio", "blank", "bos", "class", "cls", "current", "end", "eod", "eos", "eot", "first", "image", "input", "last",
    "mask", "max", "ms", "new", "next", "num", "output", "pad", "padding", "per", "prefix", "sep", "special", "start",
    "stop", "unexpected", "unk", "unknown", "video", "vision",
}  # fmt: skip
CLUES = ("pass", "secret", "key", "token", "auth", "cookie", "cred", "jwt", "hook", "dsn", "_pat", "pw", "signature",
         "string", "notify")  # fmt: skip
"""Every label of a secret holds one of these."""
_NO_VALUE = re.compile(r"(?i)true|false|none|null|yes|no|on|off|[01]?|\*+|\$\{?\w+\}?|<[^<>]*>")
_NUMBER = re.compile(r"[-+]?[0-9]{1,7}(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?(?:[mun]?s)?")


def is_secret(label: str, value: str) -> bool:
    kind = kind_of(label)
    if kind is None or _NO_VALUE.fullmatch(value):
        return False
    return kind == "password" or not _NUMBER.fullmatch(value)


@lru_cache(maxsize=4096)
def kind_of(label: str) -> str | None:
    """Return "password" if even a number is secret under this label, "token" if any other value is, else None."""
    if label in ("--notify", "STALLWART_NOTIFY"):
        return "password"
    words = [word.lower() for word in _WORD.findall(label)]
    if not words:
        return None
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if before and before in _SECRET_AFTER.get(last, "").split():
        return "password"
    if last in _ABOUT_A_SECRET:
        return None
    if any(_PASSWORD.search(word) for word in words):
        return "password"
    if last == "token":
        return None if before in _OF_A_MODEL else "token"
    if label.isupper() and before:
        if last in _SECRET_IN_VARIABLES:
            return "token" if last == "key" else "password"
        if before == "token" and last in ("id", "prod", "read", "value", "write") and words[-3:-2] != ["eos"]:
            return "token"
    return "token" if last in _SECRET or (label.isupper() and last.endswith("token")) else None
