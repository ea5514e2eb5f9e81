"""Tells from its label, or from its own look, whether a value can be a secret."""

import re
from functools import lru_cache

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
_PLACEHOLDER = re.compile(
    r"(?i)true|false|none|null|nil|yes|no|on|off|unset|not set|n/a|[01]?|[*.-]+|\$\{?\w+\}?|\$?\{\{?[\w. ]*\}?\}|%s"
    r"|<[^<>]*>|\w+://\.\.\.|\\"
)
_NUMBER = re.compile(r"[-+]?[0-9]{1,7}(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?(?:[mun]?s)?|[0-9]{1,4}(?:\.[0-9]{1,4}){2,3}")
_PIECE = re.compile(r"[A-Za-z0-9]{10,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_UUID = re.compile(r"(?i)(?<!GPU-)(?<!MIG-)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PART_OF_A_PATH = re.compile(r"(?:^|/)\.?[a-z][a-z_.-]{2,}[0-9]*/|^(?:~|\.\.?)/|\.[a-z]{2,11}$")
_MOST_JUDGED = 200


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


def is_placeholder(value: str) -> bool:
    """Such as `None`, `$HF_TOKEN` or `<your key>`."""
    return bool(_PLACEHOLDER.fullmatch(value)) and not (len(value) > 16 and looks_random(value))


def is_number(value: str) -> bool:
    """Or a version, as that of the package `google-auth`."""
    return bool(_NUMBER.fullmatch(value))


def common_start(first: str, second: str) -> int:
    """Return in how many characters they begin alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def is_path(value: str) -> bool:
    """Base64 has slashes too, but no words between them."""
    return "/" in value and bool(_PART_OF_A_PATH.search(value[:_MOST_JUDGED]))


def looks_random(value: str) -> bool:
    """True of generated keys, and of hashes. False of names such as `GPT2BPETokenizer` or `Llama-3.1-8B`."""
    value = value[:_MOST_JUDGED]
    is_cut = value.endswith(("...", "\u2026"))
    if len(value) < (7 if is_cut else 12) or value.startswith(("GPU-", "MIG-", "0x")) or is_path(value):
        return False
    if is_cut and re.fullmatch(r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9]+[.\u2026]+", value):
        return True
    return any(map(_is_random, _PIECE.findall(value))) or _is_base64(value) or bool(_UUID.search(value))


def _is_base64(value: str) -> bool:
    """Its few signs may cut it into pieces that are too short to judge."""
    letters = re.sub(r"[+/_=-]", "", value)
    if len(letters) < 14 or len(value) - len(letters) > max(3, len(value) // 7) or not letters.isalnum():
        return False
    return 0.25 <= sum(map(str.isupper, letters)) / len(letters) <= 0.8 and len(re.findall("[a-z][A-Z0-9]", value)) > 2


def _is_random(piece: str) -> bool:
    if piece.isdigit():
        return len(piece) >= 20  # a time in nanoseconds has 19
    if re.fullmatch(r"[0-9a-f]+|[0-9A-F]+", piece):
        return True
    syllables = _SYLLABLE.findall(piece)
    numbers = sum(each.isdigit() for each in syllables)
    if numbers >= 3 or len(syllables) > 0.36 * len(piece):
        return True
    if len(piece) < 20:
        return len(piece) >= 16 and numbers == 2 and (piece.islower() or piece.isupper())
    if 0.4 <= sum(map(str.isupper, piece)) / len(piece) <= 0.8:
        return True
    is_one_case = piece.islower() or piece.isupper()
    return (is_one_case and numbers > 0) or len(re.findall("[aeiouyAEIOUY]", piece)) < 0.27 * len(piece)


def is_unlike_a_word(value: str) -> bool:
    """True also of what people choose, such as `hunter2` or `pass!word`."""
    value = value[:_MOST_JUDGED].rstrip(".:!?")
    if len(value) < 6 or is_path(value) or value.startswith(("GPU-", "0x", "-")) or is_placeholder(value):
        return False
    if re.fullmatch(r"[0-9.,:/TZ+-]+[A-Za-z/%]{0,8}", value) or re.match(r"[\w.]+(?:[(\[]|=[^=])", value):
        return looks_random(value)  # a quantity, a time, a call or another setting
    return bool(re.search("[A-Za-z]", value) and re.search("[0-9!@#$%^&*]", value)) or looks_random(value)
