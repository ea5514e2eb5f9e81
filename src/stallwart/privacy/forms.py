"""Finds the secrets that are known by their own form, or by their place in a URL, a header, a call or a command."""

import re
from collections.abc import Iterator

from stallwart.privacy.labels import is_placeholder, looks_random
from stallwart.privacy.layout import Span, lines_with

# Patterns are compiled on first use. Each begins at the edge of a word and consumes it, or is bounded in length.
_PREFIXES = (
    "hf_", "api_org_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "npm_", "r8_", "gsk_", "sk_live_", "rk_live_",
    "sk_test_", "whsec_", "shpat_", "dop_v1_", "rpa_", "pplx-", "lin_api_", "ntn_", "KGAT_", "csk-",
)  # fmt: skip
_PREFIXES_OF_ANY_WORD = (
    "github_pat_", "wandb_v1_", "dckr_pat_", "glpat-", "gldt-", "glrt-", "glcbt-", "glptt-", "xoxb-", "xoxp-", "xoxa-",
    "xoxe-", "xoxs-", "xoxr-", "xapp-", "sk-", "pypi-", "nvapi-", "xai-", "AIza", "ya29.", "hvs.", "hvb.", "GOCSPX-",
    "lsv2_", "tgp_v1_", "glsa_", "glc_", "sntrys_", "tskey-", "pcsk_", "tvly-", "ATATT3", "AGE-SECRET-KEY-",
)  # fmt: skip
_TOKEN_CLUES = (
    *map(str.lower, _PREFIXES + _PREFIXES_OF_ANY_WORD), "eyj", "akia", "asia", "dapi", "local-", ":aa", "sg.",
)  # fmt: skip
_TOKEN = (
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?|(?<![\w+/-])eyJ[A-Za-z0-9+/]{40,}={0,2}"
    r"|(?:(?<![A-Za-z0-9])|(?<=\\[nt])|(?<=%[23][0-9A-F]))(?:"
    rf"(?:{'|'.join(_PREFIXES)})(?:[A-Za-z0-9]{{16,}}|(?=[a-z]{{0,15}}[0-9A-Z])[A-Za-z0-9]{{4,15}}(?=\.\.\.|\u2026))"
    rf"|(?:{'|'.join(map(re.escape, _PREFIXES_OF_ANY_WORD))})(?=[\w-]{{0,40}}[0-9A-Z])"
    r"(?:[\w-]{16,}|[\w-]{4,15}(?=\.\.\.|\u2026))"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|dapi[0-9a-f]{32}|local-[0-9a-f]{40}|(?:bot)?[0-9]{8,10}:AA[\w-]{30,}"
    r"|SG\.[\w-]{20,24}\.[\w-]{30,}"
    r")"
)
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
    r"((?s:(?!-----BEGIN ).){0,16000}?(?=-----END )"
    r"|(?:(?:\s|\\n){0,40}(?:\[\w{1,20}\]: ?|[0-9]{1,6}: )?[A-Za-z0-9+/=]{20,})+)"
)
_BASE64_LINE = r"[A-Za-z0-9+/=]+\s*"

_GAP = r"""(?:["']?,? {1,4}["']?)"""
"""Between two words of a command, whether a shell or Python's `repr` has printed it."""
_LATER = rf"[^\r\n;|&]{{0,200}}?{_GAP}"
_WORD = r"""((?<=')[^'\r\n]{1,200}(?=')|(?<=")[^"\r\n]{1,200}(?=")|[^\s"']+)"""
_STRING = r"""\\?["']([^"'\r\n]{1,200}?)\\?["']"""
_PLACES = {
    ("authorization", "cookie"): r"(?i)\b(?:authorization|cookie)\\?[\"']?[ \t]{0,4}:[ \t]{0,4}(?:b?\\?[\"'])?"
    r"(?![ \t{\[])([^\r\n\"'\\]+)",
    ("bearer",): r"(?i)\bbearer[ \t](?![a-z]{12,16}\b)([\w.~+/=-]{12,})",
    ("wandb",): rf"wandb{_GAP}login(?:{_GAP}--[a-z]{{1,12}}){{0,3}}{_GAP}(?!-|https?:)([\w.~+/=-]{{12,}})",
    ("sshpass",): rf"sshpass{_GAP}-p(?:{_GAP}|[\"'])?{_WORD}",
    ("login", "twine", "mongo"): rf"(?<![\w@/.-])(?:login|twine|mongo[a-z]{{0,7}})(?=[\"', ])"
    rf"{_LATER}-p(?:{_GAP}|=){_WORD}",
    ("mysql", "mariadb"): rf"\b(?:mysql|mariadb)[a-z]{{0,5}}(?=[\"', ]){_LATER}-p[\"']?{_WORD}",
    ("redis-cli",): rf"redis-cli{_LATER}-a{_GAP}{_WORD}",
    ("curl", "lftp", "smbclient", "http "): rf"\b(?:curl|lftp|smbclient|http(?= )){_LATER}"
    rf"""(?:-[a-zA-Z]{{0,4}}[uU]|-a|--user|--proxy-user)(?:{_GAP}|=)?[^\s:,%"']{{0,80}}[:,%](?!//)([^\s"']+)""",
    ("mc alias", "mc config"): rf"\bmc (?:alias set|config host add)(?: \S{{1,200}}){{3}} {_WORD}",
    ("htpasswd",): rf"htpasswd -[a-zA-Z]{{0,3}}b[a-zA-Z]{{0,3}}(?: \S{{1,200}}){{2}} {_WORD}",
    ("echo", "printf"): r"""\b(?:echo(?: -n)?|printf(?: ["']?%s\S{0,3})?) ["']?([^\s"'|]{1,4096})["']? ?\| ?"""
    r"[^\r\n|;]{0,200}?(?:login|passw|token|sudo -S)",
    ("<<<",): rf"""(?:login|passw|token)[^\r\n|;<]{{0,200}}<<< ?["']?{_WORD}""",
    ("password",): r"\b(?:machine \S{1,200}|login \S{1,200})\s{1,20}password[ \t]{1,20}(\S+)",
    ("--from-literal",): r"""--from-literal[= ]["']?[\w.-]{1,80}=["']?([^\s"']+)""",
    ("identified by",): rf"(?i)identified by {_STRING}",
    ("auth", "login(", "cred"): r"""(?i)(?:auth|login|creds|credentials)["']? ?[=:]? ?[(\[]"""
    rf"""(?:\\?["'][^"'\r\n]{{0,200}}["']|[\w.]{{1,60}}), ?{_STRING}[,)\]]""",
    ("login(",): rf"login\((?:[^()\r\n]{{0,200}}?\bkey ?= ?{_STRING}|{_STRING}\))",
}
"""By the words that must be on the line. The group that has matched is the secret."""
_DOUBTFUL_PLACES = {
    ("g in", "d in", "n in"): r"(?i)\b(?:log|sign)(?:g?ed|g?ing)? in"
    r"[^\r\n]{0,60}? (?:with|using|via):? ([\w+/=.~-]+)",
    ("token/", "key/", "secret/"): r"(?i)\b(?:token|api[_-]?key|secret)/([\w+=-]+(?:/(?-i:(?![a-z]+\b))[\w+=-]+){0,8})",
    ("@",): r"(?<![\w.:/-])[\w.-]{1,64}:([\w+=.~-]{12,200})@[\w-]{1,63}[.:/](?<!@sha256:)",
    ("client(", "api(", "experiment(", "whoami(", "github(", "openai(", "bot("): r"(?i)(?:client|api|experiment|whoami"
    rf"|github|openai|bot)\({_STRING}",
}
"""The same, where the secret must also look random."""

_URL = r"(?<![A-Za-z0-9+])([A-Za-z][A-Za-z0-9+]{0,30})://([^\s\"'<>`]+)"
_PLAIN_SCHEMES = (
    r"https?|wss?|file|tcp|udp|env|unix|s3[an]?|gs|gcs|az|abfss?|wasbs?|hdfs|hf|oss|r2|s?ftps?|ssh|git|\w+\+\w+|rsync"
    r"|etcd|c10d|grpcs?|ray|ipc|nfs|docker|oci|socks\w*|rediss?|postgres(?:ql)?|mysql|mongodb|sqlite|amqps?|pkg"
)
"""Any other scheme may be one of Apprise's, where the host and path are themselves the secret."""
_WEBHOOK = (
    r"(?i)^hooks\.[^/]*|^[^/]*(?:webhook|\.logic\.azure\.com|ntfy\.sh|hc-ping\.com)[^/]*|/(?:webhooks?|hooks)(?=/)"
)
_SIGNED = r"(?i)[?&](?:amp;)?(?:sig|signature|key|code|pass|pwd|policy|awsaccesskeyid)=([^&#]+)"
# A password may hold a slash; a path may hold an at sign, as in host:443/model@main. The text may have been cut short.
_LOGIN = r"([^/:?\[]*):(?![0-9]{1,5}(?:/|\.*$))(?:([^?]*|[^/]*)@|([^/]+)(?:\.\.\.|\u2026)$)"


def secrets_by_form(text: str, lower: str) -> Iterator[Span]:
    """`lower` is the text in lower case, and of the same length."""
    if "private key" in lower:
        yield from _private_keys(text)
    yield from (match.span() for match in _matches(_TOKEN, _TOKEN_CLUES, text, lower))
    for url in _matches(_URL, ("://",), text, lower):
        if not is_placeholder(url[2]):
            yield from ((url.start(2) + start, url.start(2) + end) for start, end in _in_url(url[1].lower(), url[2]))
    for clues, pattern in _PLACES.items():
        for match in _matches(pattern, clues, text, lower):
            if not is_placeholder(match[match.lastindex or 0]):
                yield match.span(match.lastindex or 0)
    for clues, pattern in _DOUBTFUL_PLACES.items():
        yield from (match.span(1) for match in _matches(pattern, clues, text, lower) if looks_random(match[1]))


def _matches(pattern: str, clues: tuple[str, ...], text: str, lower: str) -> Iterator[re.Match[str]]:
    for start, end in lines_with(clues, lower):
        yield from re.compile(pattern).finditer(text, start, end)


def _private_keys(text: str) -> Iterator[Span]:
    yield from (key.span(1) for key in re.finditer(_PRIVATE_KEY, text))
    # The tail of a log may begin inside a key.
    if (end := re.search(r"-----END [A-Z0-9 ]{0,30}PRIVATE KEY", text)) and "-----BEGIN " not in text[: end.start()]:
        start = end.start()
        while start and re.fullmatch(_BASE64_LINE, text[(above := text.rfind("\n", 0, start - 1) + 1) : start]):
            start = above
        yield start, max(start, end.start() - 1)


def _in_url(scheme: str, rest: str) -> Iterator[Span]:
    if not re.fullmatch(_PLAIN_SCHEMES, scheme):
        yield 0, len(rest)
        return
    host = 0
    if login := re.match(_LOGIN, rest):
        host = login.end()
        yield login.span(login.lastindex or 0)
        if len(login[1]) >= 20:
            yield login.span(1)
    elif scheme.endswith(("http", "https")) and (user := re.match(r"[^/?@]+@", rest)):
        host = user.end()
        yield 0, host - 1
    if (hook := re.search(_WEBHOOK, rest[host:])) and host + hook.end() < len(rest):
        yield host + hook.end() + 1, len(rest)
    yield from (signed.span(1) for signed in re.finditer(_SIGNED, rest))
