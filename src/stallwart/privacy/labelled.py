"""Finds the labels of secrets in a text, and the value that belongs to each.

The less certain the label, or the looser its tie to a value, the more that value must look like a secret:

    api_key=V   api_key .... V   | api_key | V |     anything but a placeholder, a path or code
    the token is V   password V                      what is unlike a word
    key=V   token for ann, as stored: V              what looks random

All that is done for one label is bounded, so the time is linear in the text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from stallwart.privacy.labels import (
    CLUES,
    LONGEST_LABEL,
    is_doubtful,
    is_path,
    is_secret,
    is_unlike_a_word,
    kind_of,
    looks_random,
    words_of,
)
from stallwart.privacy.layout import (
    RULES,
    Span,
    continuation,
    following_lines,
    in_column,
    line_around,
    lines_with,
    shape_of,
)

_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789_-"
_SURROUNDINGS = 600
_REACH = 120
_WORD_BEFORE = re.compile(r"([A-Za-z]{2,12})[ .]$")

_QUOTE = r"""(?:\\{0,7}["'`]|&quot;|&#x27;|&#3[49];|%22)"""
_END_OF_LABEL = rf"(?:{_QUOTE}[\])]?|\*\*|\])?"
_TYPE = r":[ ]?(?:Optional\[)?(?:str|bytes|SecretStr|string)\]?(?: \| None)?(?= ?=)"
_ASSIGNS = re.compile(
    rf"{_END_OF_LABEL}(?:{_TYPE})?[ \t]{{0,100}}"
    r"(?:(?P<sign>=>|[:?]=|=(?!=)|:(?!:)(?:\*\*(?= ))?|%3[AD]|\uff1a)"
    rf"|(?P<rule>[.\u00b7\u2026]{{3,200}}:?|(?:\. ){{3,100}}|[-_=]{{3,200}}(?= )|[{RULES}]|->|\u2192))[ \t]{{0,100}}"
)
_SET_TO_A_NUMBER = re.compile(r"""["']? ?[=:] {0,20}[0-9]{1,7}(?:\.[0-9]+)?(?![^\s,|])""")
_NEXT_ITEM = re.compile(rf"{_QUOTE}[ ]?,[ ]{{0,4}}(?:(?:default|value)=)?(?=[bru]?{_QUOTE})")
_AFTER_AN_OPTION = re.compile(rf"(?:{_QUOTE},? ?(?={_QUOTE})|[ \t]{{1,20}})(?!-|{_QUOTE}-)")
_ABOUT_AN_OPTION = re.compile(
    r"(?:and|or|to|is|was|in|if|for|with|takes|needs|requires|must|option|flag|argument|URL|TOKEN|KEY)(?![^\s`.,])"
)
_VALUE_FIELD = re.compile(
    rf"(?i)(?:[^\w\n]|\\n|&quot;){{0,60}}?(?:value|val|default){_QUOTE}?[ ]{{0,9}}[:=>][ ]{{0,40}}"
)
_SETS_A_VARIABLE = re.compile(r"(?:\b(?:setenv|setx|ENV|set -[a-zA-Z]+|config(?:ure)? set)) [\w.]{0,40}$")
_LINKING_WORDS = re.compile(
    rf"(?i){_END_OF_LABEL}(?:[ \t]{{1,100}}(?:is|was|set|to|of|as|now|value|provided|used|given|found)\b:?){{0,4}}"
    r"(?:[ \t]{1,100}(?:==? |- )?|[(\[,])[(\[]?"
)
_QUOTED = re.compile(
    r"""[bruf]?(?:("{3}|'{3}|\\{1,7}["']|&quot;|&\#x27;|&\#3[49];|%22|`)(?P<a>[^\r\n]{0,4096}?)\1"""
    r"""|"(?P<b>(?:[^"\\\r\n]|\\.){0,4096})"|'(?P<c>(?:[^'\\\r\n]|\\.){0,4096})')"""
)
_BARE_CHARACTER = rf"""(?:(?![,;&][\w-]{{1,40}}=|\\+[nr"']|</|\| )[^\s"'`{RULES[1:]}])"""
_BARE = re.compile(rf"""(?:[bruf]?\\{{0,7}}["'])?({_BARE_CHARACTER}{{1,200}})""")
_REST_OF_BARE = re.compile(rf"{_BARE_CHARACTER}*")
_CODE = re.compile(
    r"[A-Za-z_][\w.]{0,80}[(\[]|[(\[{|>]|\$[({]|(?:self|args|cfg|config|os|opts?|settings|kwargs)\.[a-z_.]+$"
    r"|(?:lambda|str|bytes|int|bool|Any|SecretStr|Tensor)$"
)
_LONG_WORD = re.compile(r"(?<![\w+/~-])[\w+/~-][\w+/~.-]{5,200}={0,2}\u2026?")
_OTHER_THING = re.compile(
    r"(?i)(?:(?:(?<![a-z])|(?<=\\n))(?:commit|sha[0-9]*|hash|md5|digest|checksum|fingerprint|revision|rev|version|id|uuid|guid|etag"
    r"|run|job|request|trace|container|image|gpu|host|node|pod|model|dataset|branch|checkpoint|snapshot|root)s?\W{1,5}"
    r"|://[^\s\"']*)$"
)
_OWN_LABEL = re.compile(r"""(?i)(?:(\w+)["']? ?=|["'](\w+)\\?["']:|(\w+_\w+):)[ "'\\]{0,4}$""")
_NEUTRAL_LABELS = ("value", "val", "default", "data", "content", "text")
_LABEL_FOLLOWS = re.compile(
    r"""(?i)["'`]?(?: (?:is|was|as|for) (?:[\w'-]{1,16} ){0,5}|\s?\(|\s{1,9}# (?:\w{1,16} ){0,3}"""
    r"""| >>? ?[\w~$/.-]{0,80}|,?\s{0,40}(?:\[\w+\]:\s{0,40})?["']?(?:name|key)["']?[:=] ?["']?)$"""
)
_ALONE = re.compile(rf"""[-\s"']*(?!\w+=[^=])([^\s"']+?)["',;)\s{RULES}]*""")
_ABOUT_A_LOOKUP = re.compile(r"(?i)(?:cache|store|state_dict|rendezvous|bucket|checkpoint)(?![a-z]|\.py)")


def labelled_secrets(text: str, lower: str) -> Iterator[Span]:
    """`lower` is the text in lower case, and of the same length."""
    harmless = set()
    for line in lines_with(CLUES, lower):
        if (shape := shape_of(lower, line)) not in harmless:
            spans = list(_in_line(text, lower, line))
            harmless.update([] if spans else [shape])
            yield from spans


def _in_line(text: str, lower: str, line: Span) -> Iterator[Span]:
    done, harmless = 0, set()
    for start, end in _labels(text, lower, line):
        surroundings = hash((text[max(0, start - _SURROUNDINGS) : start], text[start : end + _SURROUNDINGS]))
        if end <= done or surroundings in harmless:  # a long line may repeat itself
            continue
        spans = secrets_beside(text, start, end)
        harmless.update([] if spans else [surroundings])
        for span in spans:
            yield span
            yield from continuation(text, span)
            done = max(done, span[1]) if span[0] < line[1] else done


def _labels(text: str, lower: str, line: Span) -> list[Span]:
    found = set()
    for clue in CLUES:
        at = lower.find(clue, *line)
        while at >= 0:
            before = lower[max(0, at - LONGEST_LABEL) : at]
            start = at - len(before) + len(before.rstrip(_NAME_CHARACTERS))
            after = lower[at : at + LONGEST_LABEL]
            end = at + len(after) - len(after.lstrip(_NAME_CHARACTERS))
            if start and text[start - 1] == "\\" and text[start] in "nrt":  # an escaped line break
                start += start < at
            if _may_be_a_label(name := text[start:end].rstrip("-_")):
                found.add((start, start + len(name)))
            at = lower.find(clue, end, line[1])
    return sorted(found)


@lru_cache(maxsize=4096)
def _may_be_a_label(name: str) -> bool:
    is_a_rate = not {"per", "sec", "s", "num", "max", "total"}.isdisjoint(words_of(name))
    return bool(kind_of(name)) or name.lower() == "string" or (is_doubtful(name) and not is_a_rate)


def secrets_beside(text: str, start: int, end: int) -> list[Span]:
    """The label lies from `start` to `end`."""
    label = _with_the_word_before(text, start, end)
    if _SET_TO_A_NUMBER.match(text, end) and kind_of(label) != "password":
        return []
    if not kind_of(label):
        return _after_a_doubtful_label(text, label, start, end) if is_doubtful(label) else []
    found = _after_a_sure_label(text, label, start, end)
    return found or [*_random_words_near(text, start, end), *in_column(text, start)]


def _with_the_word_before(text: str, start: int, end: int) -> str:
    """It decides in `API key` and in `eos token`."""
    name = text[start:end]
    if name.lower() in ("key", "keys", "token", "tokens", "string", "pass"):
        before = _WORD_BEFORE.search(text[max(0, start - 13) : start])
        if before and not (name.isupper() and before[1].isupper() and before[1] != "API"):
            return f"{before[1]} {name}"
    return name


def _value_at(text: str, start: int) -> tuple[Span, bool] | None:
    """Return where the value lies, and whether it has quotes."""
    if quoted := _QUOTED.match(text, start):
        return quoted.span(quoted.lastgroup or 0), True
    if not (bare := _BARE.match(text, start)):
        return None
    return (bare.start(1), bare.start(1) + len(bare[1].rstrip(",;)]}"))), False


def _whole(text: str, span: Span) -> list[Span]:
    """Only the start of a value without quotes has been looked at so far."""
    start, end = span
    rest = _REST_OF_BARE.match(text, end) if end - start >= 190 else None
    return [(start, rest.end() if rest else end)]


def _after_a_sure_label(text: str, label: str, start: int, end: int) -> list[Span]:
    tie, position = _tie(text, label, start, end)
    if not (found := _value_at(text, position) if tie else None):
        return []
    (first, last), is_quoted = found
    value = text[first:last]
    if not is_secret(label, value) or (is_path(value) and value[0] in "/~."):
        return []
    if not is_quoted and (_CODE.match(value) or value.lower() in ("bearer", "basic", "token")):
        return [] if not re.match(r"[^(\[{$|>]*[0-9][^(\[]*[(\[]", value) else _whole(text, (first, last))
    if tie == "loose":
        is_secret_here = is_unlike_a_word(value) or (is_quoted and "pass" in label.lower() and text[end] == " ")
    else:
        is_secret_here = is_quoted or not _is_prose_or_a_variable(text, label, end, (first, last))
    if not is_secret_here:
        return []
    return [(first, last), *_further_items(text, last)] if is_quoted else _whole(text, (first, last))


def _tie(text: str, label: str, start: int, end: int) -> tuple[str | None, int]:
    """Return "firm" or "loose", and where the value begins."""
    is_a_common_word = label.split()[-1].lower() in ("token", "auth", "cookie", "credentials", "secret", "secrets")
    if label.startswith("-") and (tie := _AFTER_AN_OPTION.match(text, end)):
        return "loose" if _ABOUT_AN_OPTION.match(text, tie.end()) else "firm", tie.end()
    if tie := _VALUE_FIELD.match(text, end):
        return "firm", tie.end()
    if tie := _ASSIGNS.match(text, end):
        return "loose" if tie["rule"] and is_a_common_word else "firm", tie.end()
    if text[start - 1 : start] == "<" and text[end : end + 1] == ">":
        return ("firm" if "</" in text[end : end + 4096].partition("\n")[0] else None), end + 1
    if tie := _NEXT_ITEM.match(text, end):
        is_first = text[max(0, start - 9) : start].rstrip("\"'\\bu ").endswith(("(", "["))
        another_name = re.match(r"""\W+[A-Z_]+["'\\]""", text[tie.end() : tie.end() + 80])
        return "firm" if is_first and not is_a_common_word and not another_name else "loose", tie.end()
    if tie := _LINKING_WORDS.match(text, end):
        return "firm" if _SETS_A_VARIABLE.search(text[max(0, start - 60) : start]) else "loose", tie.end()
    return None, end


def _is_prose_or_a_variable(text: str, label: str, end: int, span: Span) -> bool:
    """As in `Invalid token: it has expired` and `login(token=hf_token)`."""
    value, after = text[span[0] : span[1]], text[span[1] : span[1] + 40]
    if not re.fullmatch(r"[A-Z]?[a-z_]{1,18}", value):
        return False
    if after.startswith((",", ")")) and (value == label or ("_" in value and bool(kind_of(value)))):
        return True
    return (
        "pass" not in label.lower() and text[end : span[0]] == ": " and bool(re.match(r" [A-Za-z`']+(?![\w=:])", after))
    )


def _further_items(text: str, end: int) -> Iterator[Span]:
    while (tie := _NEXT_ITEM.match(text, end)) and (found := _value_at(text, tie.end())):
        (start, end), _ = found
        if not looks_random(text[start:end]):
            return
        yield start, end


def _after_a_doubtful_label(text: str, label: str, start: int, end: int) -> list[Span]:
    words = words_of(label)
    if words[-1] in ("key", "keys") and _ABOUT_A_LOOKUP.search(text[max(0, start - 40) : start].rpartition("\n")[2]):
        return []
    if words[-1].startswith(("authentic", "authoriz")) or label.lower() in ("login", "--relogin", "bearer"):
        return list(_random_words_near(text, start, end))
    tie, position = _tie(text, label, start, end)
    if tie and (found := _value_at(text, position)):
        value = text[found[0][0] : found[0][1]]
        is_a_password = tie == "firm" and words[-1] in ("pass", "pw", "pwd") and " " not in label
        if (looks_random(value) and " " not in value and (found[1] or not _CODE.match(value))) or (
            is_a_password and is_unlike_a_word(value)
        ):
            return _whole(text, found[0])
    reaches_on = words[-1] in ("key", "keys", "token", "cred") or (words[-1] == "tokens" and tie == "firm")
    return list(_random_words_near(text, start, end, reach=_REACH // 2)) if reaches_on else []


def _random_words_near(text: str, start: int, end: int, reach: int = _REACH) -> Iterator[Span]:
    line_start, line_end = line_around(text, start)
    # In `secrets = {"wandb": ...}` the labels that follow belong to this one.
    opens = bool(re.match(r"""["']? ?[:=] ?[{\[(]""", text[end : end + 6]))
    is_password = "passw" in text[start:end].lower()
    for word in _LONG_WORD.finditer(text, end, min(line_end, end + reach + 200)):
        if word.start() > end + reach:
            break
        if looks_random(word[0]):
            if not _belongs_elsewhere(text[end : word.start()], any_label=not opens):
                yield from _random_word(text, word)
        elif is_password and text[end : word.start()].endswith((": ", " is ", " to ")):
            found = _value_at(text, word.start())
            if found and found[0][1] >= line_end - 1 and is_unlike_a_word(text[found[0][0] : found[0][1]]):
                yield found[0]
    if line_end - end < 60:
        yield from _on_following_lines(text, start, text[end:line_end])
    before = text[max(line_start - 80, start - 200, 0) : start]
    if reach == _REACH and (link := _LABEL_FOLLOWS.search(before, max(0, len(before) - 100))):
        offset = start - len(before)
        for word in _LONG_WORD.finditer(text, offset, offset + link.start()):
            is_last = word.end() == offset + link.start()
            if is_last and looks_random(word[0]) and not _belongs_elsewhere(text[offset : word.start()]):
                yield word.span()


def _on_following_lines(text: str, label_start: int, rest: str) -> Iterator[Span]:
    """The value of a name/value pair, a value that has a line of its own, and the entries of a block."""
    is_open = bool(re.fullmatch(rf"""[^\n]*?[:=(\[{{][ |>+\\\[({{{RULES}-]*\r?|[ \\{RULES}]*\\\r?""", rest))
    if not (is_open or re.fullmatch(r"\W*", rest)):
        return
    for number, (start, end, is_deeper) in enumerate(following_lines(text, label_start)):
        if number < 2 and (field := _VALUE_FIELD.match(text, start, end)):
            found = _value_at(text, field.end())
            if found and _is_value_of(text, label_start, text[found[0][0] : found[0][1]]):
                yield from _whole(text, found[0])
            return
        if number == 0 and (alone := _ALONE.fullmatch(text, start, end)):
            is_its_value = is_open and is_deeper and ":" not in alone[1] and is_unlike_a_word(alone[1])
            if is_its_value or looks_random(alone[1]):
                yield alone.span(1)
                continue
        if not (is_open and is_deeper):
            return
        for word in _LONG_WORD.finditer(text, start, end):
            if looks_random(word[0]) and not _belongs_elsewhere(text[start : word.start()], any_label=False):
                yield from _random_word(text, word)


def _is_value_of(text: str, label_start: int, value: str) -> bool:
    label = re.split(r"[^\w-]", text[label_start : label_start + LONGEST_LABEL], maxsplit=1)[0]
    return (is_secret(label, value) and not is_path(value)) or looks_random(value)


def _random_word(text: str, word: re.Match[str]) -> list[Span]:
    return _whole(text, (word.start(), word.start() + len(word[0].rstrip("."))))


def _belongs_elsewhere(before: str, *, any_label: bool = True) -> bool:
    """A hash or an id near a label of a secret says what it is."""
    if _OTHER_THING.search(before[-120:]):
        return True
    own = _OWN_LABEL.search(before[-40:]) if any_label else None
    return own is not None and own[own.lastindex or 0].lower() not in _NEUTRAL_LABELS
