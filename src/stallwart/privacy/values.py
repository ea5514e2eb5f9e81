"""Tells from its look whether a value can be a secret."""

import re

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
