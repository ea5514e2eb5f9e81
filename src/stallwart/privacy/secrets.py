"""Removes tokens and passwords, in time linear in the text. Line breaks stay, so line numbers hold."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, pairwise

from stallwart.privacy.labels import CLUES, is_secret, kind_of

REMOVED = "***"
_SHORTEST_KNOWN = 6
"""A shorter value is too likely to occur by chance, and is removed only beside its label."""
_ORDINARY = r"[a-z]{,11}|[0-9]{,7}|~?(?:/[\w.-]{1,30})+"
"""So is a plain word, a small number or the path of a key's file."""

# Patterns are compiled on first use. Each begins at the edge of a word and consumes it, or is bounded in length.
_PREFIXES = (
    "hf_", "api_org_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "npm_", "r8_", "gsk_",
    "sk_live_", "rk_live_", "sk_test_",
)  # fmt: skip
_PREFIXES_OF_ANY_WORD = (
    "github_pat_", "wandb_v1_", "dckr_pat_", "glpat-", "gldt-", "glrt-", "glcbt-", "xoxb-", "xoxp-", "xoxa-", "xoxe-",
    "xapp-", "sk-", "pypi-", "nvapi-", "xai-", "AIza", "ya29.", "hvs.",
)  # fmt: skip
_TOKEN_CLUES = (*map(str.lower, _PREFIXES + _PREFIXES_OF_ANY_WORD), "eyj", "akia", "asia", "dapi", "local-", ":aa")
_TOKEN = (
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?:(?<![A-Za-z0-9])|(?<=\\[nt])|(?<=%[23][0-9A-F]))(?:"
    rf"(?:{'|'.join(_PREFIXES)})[A-Za-z0-9]{{16,}}"
    rf"|(?:{'|'.join(map(re.escape, _PREFIXES_OF_ANY_WORD))})(?=[\w-]{{0,40}}[0-9A-Z])[\w-]{{16,}}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|dapi[0-9a-f]{32}|local-[0-9a-f]{40}|(?:bot)?[0-9]{8,10}:AA[\w-]{30,}"
    r")"
)
_PRIVATE_KEY = (
    r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----)"
    r"((?s:(?!-----BEGIN ).){0,16000}?(?=-----END )|(?:(?:\s|\\n){0,40}[A-Za-z0-9+/=]{20,})+)"
)
_WORD_CLUES = ("authorization", "cookie", "bearer", "login", "sshpass", "curl")
_AFTER_WORDS = (
    r"(?i)\b((?:authorization|cookie)\\?[\"']?[ \t]{0,4}:[ \t]{0,4}(?:b?\\?[\"'])?)[^\r\n\"'\\]+"
    r"|\b(bearer[ \t]|wandb login(?: --[a-z]{1,12}){0,3} )[\w.~+/=-]{12,}"
    r"|\b(sshpass -p ?|(?:docker|podman) login[^\r\n]{0,200}? -p |curl[^\r\n]{0,200}? (?:-u|--user) [^\s:]{0,80}:)\S+"
)
_URL = r"(?<![A-Za-z0-9+])([A-Za-z][A-Za-z0-9+]{0,30})://([^\s\"'<>`]+)"
_PLAIN_SCHEMES = (
    r"https?|wss?|file|tcp|udp|env|unix|s3[an]?|gs|gcs|az|abfss?|wasbs?|hdfs|hf|oss|r2|s?ftps?|ssh|git|\w+\+\w+|rsync"
    r"|etcd|c10d|grpcs?|ray|ipc|nfs|docker|oci|socks\w*|rediss?|postgres(?:ql)?|mysql|mongodb|sqlite|amqps?|pkg"
)
"""Any other scheme may be one of Apprise's, where the host and path are themselves the secret."""
_WEBHOOK = (
    r"(?i)^hooks\.[^/]*|^[^/]*(?:webhook|\.logic\.azure\.com|ntfy\.sh|hc-ping\.com)[^/]*|/(?:webhooks?|hooks)(?=/)"
)
_SIGNED = r"(?i)([?&](?:amp;)?(?:sig|signature|key|code|pass|pwd|policy|awsaccesskeyid)=)[^&#]+"
_LABEL = (
    r"(?<![\w-])(?:([\w-]{2,80})(?:\\?[\"']\]?)?[ \t]{0,20}[=:](?![=:])[ \t]{0,20}"
    r"|(--[\w.-]{2,80})(?:[ \t]+|[\"'], ?)(?!-))"
)
_VALUE = r"""b?\\"([^"\r\n]{0,4096}?)\\"|b?"((?:[^"\\\r\n]|\\.){0,4096})"|b?'([^'\r\n]{0,4096})'|["']?([^\s"']+)"""
_VALUE_IN_A_QUERY = r"""([^\s"'&]+)"""
_MOST_LEARNT_FROM_TEXT = 100


class Scrubber:
    """Also removes the values of the secret variables and options that it has learnt, wherever they appear."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.known: list[str] = []
        self.learn((os.environ if environment is None else environment).items())

    def learn(self, labelled: Iterable[tuple[str, str]]) -> None:
        found = {value for label, value in labelled if len(value) >= _SHORTEST_KNOWN and is_secret(label, value)}
        distinct = {value for value in found if not re.fullmatch(_ORDINARY, value)}
        self.known = sorted({*self.known, *distinct}, key=len, reverse=True)

    def learn_command(self, command: list[str]) -> None:
        self.learn((word, value) for word, value in pairwise(command) if _takes(word, value))
        self.learn((word.partition("=")[0], word.partition("=")[2]) for word in command if _is_assignment(word))

    def learn_text(self, text: str) -> None:
        """A log that shows a secret beside its label may show it again without."""
        found = dict.fromkeys((label, text[start:end]) for label, start, end in _labelled_secrets(text))
        random_looking = (pair for pair in found if re.fullmatch(r"(?=.*[0-9])(?=.*[A-Za-z])\S{10,500}", pair[1]))
        self.learn(islice(random_looking, _MOST_LEARNT_FROM_TEXT))

    def without_known(self, text: str) -> str:
        for value in self.known:
            text = text.replace(value, REMOVED + "\n" * value.count("\n"))
        return text

    def text(self, text: str) -> str:
        if "\x1b" in text:  # a colour may come between a label and its value
            text = re.sub(r"\x1b\[[0-9;]{0,40}m", "", text)
        text = self.without_known(text)
        if "PRIVATE KEY" in text:
            text = re.sub(_PRIVATE_KEY, lambda key: key[1] + REMOVED + "\n" * key[2].count("\n"), text)
        text = _in_lines_with(("://",), text, lambda line: re.sub(_URL, _without_credentials, line))
        text = _in_lines_with(_TOKEN_CLUES, text, lambda line: re.sub(_TOKEN, REMOVED, line))
        text = _in_lines_with(_WORD_CLUES, text, lambda line: re.sub(_AFTER_WORDS, _only_the_words, line))
        return _in_lines_with(CLUES, text, _without_labelled_values)

    def command(self, command: list[str]) -> list[str]:
        self.learn_command(command)
        return [self._argument(command, index) for index in range(len(command))]

    def environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        self.learn(environment.items())
        return {name: REMOVED if is_secret(name, value) else self.text(value) for name, value in environment.items()}

    def _argument(self, command: list[str], index: int) -> str:
        word, previous = command[index], command[index - 1] if index else ""
        label, _, value = word.partition("=")
        if _takes(previous, word) or (previous == "-p" and {"sshpass", "login"} & set(command[:8])):
            return REMOVED
        if previous in ("-u", "--user") and "curl" in command[:8] and ":" in word:
            return f"{word.partition(':')[0]}:{REMOVED}"
        return f"{label}={REMOVED}" if _is_assignment(word) and is_secret(label, value) else self.text(word)


def scrub_text(text: str) -> str:
    return Scrubber().text(text)


def scrub_command(command: list[str]) -> list[str]:
    return Scrubber().command(command)


def scrub_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return Scrubber().environment(environment)


def _in_lines_with(clues: tuple[str, ...], text: str, change: Callable[[str], str]) -> str:
    """Looking for plain words first is many times quicker than the patterns, and a restart waits for this."""
    lower = text.lower()
    if not (present := [clue for clue in clues if clue in lower]):
        return text
    if "\n" not in text:
        return change(text)
    has_clue = re.compile("|".join(map(re.escape, present))).search
    pairs = zip(text.split("\n"), lower.split("\n"), strict=True)
    return "\n".join(change(line) if has_clue(lowered) else line for line, lowered in pairs)


def _only_the_words(match: re.Match[str]) -> str:
    return (match[1] or match[2] or match[3]) + REMOVED


def _takes(option: str, value: str) -> bool:
    return bool(re.fullmatch(r"--?[\w.-]+", option)) and not value.startswith("--") and is_secret(option, value)


def _is_assignment(word: str) -> bool:
    return bool(re.match(r"[\w.+-]+=", word))


def _without_credentials(url: re.Match[str]) -> str:
    scheme, rest = url.groups()
    if not re.fullmatch(_PLAIN_SCHEMES, scheme.lower()):
        return f"{scheme}://{REMOVED}"
    # A password may hold a slash; a path may hold an at sign, as in host:443/model@main.
    if login := re.match(r"([^/:?]*):(?![0-9]{1,5}/)[^?]*@", rest):
        rest = f"{login[1] if len(login[1]) < 20 else REMOVED}:{REMOVED}@{rest[login.end() :]}"
    elif scheme.lower().endswith(("http", "https")):
        rest = re.sub(r"^[^/?@]+@", f"{REMOVED}@", rest)
    if (hook := re.search(_WEBHOOK, rest)) and hook.end() < len(rest):
        rest = f"{rest[: hook.end()]}/{REMOVED}"
    return f"{scheme}://" + re.sub(_SIGNED, rf"\1{REMOVED}", rest)


def _labelled_secrets(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the label of each, and where its value starts and ends."""
    done = 0
    for match in re.finditer(_LABEL, text):
        label = match[1] or match[2]
        if match.end() < done or not kind_of(label):
            continue
        pattern = _VALUE_IN_A_QUERY if text[match.start() - 1 : match.start()] in ("?", "&") else _VALUE
        if not (value := re.compile(pattern).match(text, match.end())):
            continue
        start, done = value.span(value.lastindex or 0)
        if value.lastindex == 4:  # without quotes, so the punctuation after it is not its own
            done = start + len(text[start:done].rstrip(",;)]}"))
        if is_secret(label, text[start:done]):
            yield label, start, done


def _without_labelled_values(text: str) -> str:
    parts, done = [], 0
    for _, start, end in _labelled_secrets(text):
        parts += [text[done:start], REMOVED]
        done = end
    return "".join([*parts, text[done:]])
