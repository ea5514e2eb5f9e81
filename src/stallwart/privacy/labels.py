"""Tells from the name of a variable, option or field whether its value is a secret."""

import re
from functools import lru_cache

from stallwart.privacy.values import is_number, is_placeholder, looks_random

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(
    r"passwor[dt]|passwd|passphrase|passcode|secret(?:s|key)?$"
    r"|(?:api|access|app|auth|bearer|hf|private|refresh|session|wandb)(?:key|token)s?$"
)
_SECRET = {"auth", "authorization", "cookie", "cookies", "credential", "credentials", "creds", "jwt", "webhook"}
_SECRET_IN_VARIABLES = {"dsn", "key", "pass", "pat", "pw", "pwd"}
_SECRET_AFTER = {
    "key": "access account api app auth client consumer deploy encryption licence license master private secret"
    " service shared sign signing ssh storage subscription wandb",
    "code": "access activation auth authorization recovery",
    "keys": "access api private secret",
    "phrase": "pass",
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
_OF_MANY_USES = {
    "auth", "authenticate", "authenticated", "authenticating", "authentication", "authorize", "authorized", "basic",
    "bearer", "cookie", "cred", "credential", "credentials", "jsessionid", "key", "keys", "login", "oauth", "pass",
    "pat", "psk", "pw", "pwd", "relogin", "sas", "sessionid", "signature", "token", "tokens",
}  # fmt: skip
_OF_NO_SECRET = {
    "cache", "checksum", "commit", "digest", "dir", "error", "file", "fingerprint", "graph", "hash", "host",
    "idempotency", "missing", "name", "node", "object", "partition", "path", "primary", "pub", "public", "rendezvous",
    "run", "sha", "sort", "store", "unexpected",
}  # fmt: skip
LONGEST_LABEL = 80
CLUES = ("pass", "secret", "key", "token", "auth", "cookie", "cred", "jwt", "hook", "dsn", "pat", "pw", "signature",
         "string", "notify", "login", "bearer", "basic", "psk", "sas", "sessionid", "_code", "-code")  # fmt: skip
"""Every label of a secret holds one of these."""


def is_secret(label: str, value: str) -> bool:
    kind = kind_of(label)
    if kind is None or is_placeholder(value):
        return False
    return kind == "password" or not is_number(value)


def is_secret_variable(name: str, value: str) -> bool:
    """Also under a doubtful name, such as `--key` or `TOKEN_FOR_CI`, if the value is a random word."""
    return is_secret(name, value) or (is_doubtful(name) and " " not in value and looks_random(value))


@lru_cache(maxsize=4096)
def is_doubtful(label: str) -> bool:
    """Say whether it names a secret only at times, as `key` does, so that the value must decide."""
    words = words_of(label)
    if not _OF_NO_SECRET.isdisjoint(words):
        return False
    return any(word in _OF_MANY_USES or word.endswith(("token", "key")) or _PASSWORD.search(word) for word in words)


def words_of(label: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(label)]


@lru_cache(maxsize=4096)
def kind_of(label: str) -> str | None:
    """Return "password" if even a number is secret under this label, "token" if any other value is, else None."""
    if label in ("--notify", "STALLWART_NOTIFY"):
        return "password"
    words = words_of(label)
    if not words:
        return None
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if before and before in _SECRET_AFTER.get(last, "").split():
        return "password"
    if last in _ABOUT_A_SECRET:
        return None
    if any(_PASSWORD.search(word) for word in words):
        return "token" if "secret" in words[:-2] and last != "key" else "password"
    if last == "token":
        return None if before in _OF_A_MODEL else "token"
    if label.isupper() and before:
        if last in _SECRET_IN_VARIABLES:
            return "token" if last == "key" else "password"
        if before == "token" and last in ("id", "prod", "read", "value", "write") and words[-3:-2] != ["eos"]:
            return "token"
    return "token" if last in _SECRET or (label.isupper() and last.endswith("token")) else None
