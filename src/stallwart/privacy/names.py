"""Finds users, hosts and addresses, and replaces each, always with the same alias."""

import functools
import ipaddress
import itertools
import re
from collections.abc import Iterable, Iterator
from importlib import resources

from stallwart.util.hostlist import expand_hosts, host_list

_IPV4 = r"(?<![0-9.])(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?![0-9]|\.[0-9])"
_MAC = r"(?<![\w:])(?:[0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}(?![\w:])"
_IPV6 = r"(?<![0-9A-Za-z])(?=[0-9a-fA-F]{1,4}:[0-9a-fA-F]{0,4}:)[0-9a-fA-F:]{6,45}(?!\w|\.[0-9])"
_ADDRESS = re.compile(f"(?P<v4>{_IPV4})|(?P<mac>{_MAC})|(?P<v6>{_IPV6})")
_KEPT = ("127.", "0.", "255.", "172.17.0.1.")
"""These name nobody, and explain failures: loopback, any address, a mask and Docker's bridge."""
_BEFORE_A_VERSION = re.compile(
    r"(?i)(?:[=<>~]=|\.so\.|\bv|(?:version|kernel|linux|wsl2?|bios|agesa|driver|firmware|cudnn|cu1[0-9]|cublas|nccl)"
    r"(?: is| to| from| before| than)?[\s\"':=(_-]{1,30}|\bnvidia[_-][\w-]{1,30}[ =-]{1,30})$"
)
_AFTER_A_VERSION = re.compile(r"-microsoft|\.dist-info|-py[23]|-cp3|-[0-9]+\b|\+")
_PORT = re.compile(r":[0-9]{2,5}\b|<[0-9]+>|[\"'], [0-9]")

_NAME = r"([A-Za-z0-9][\w.-]{0,252})"
USER_FIELD = re.compile(r"(?i)(?:\w*_)?(?:user|username|logname|login|entity|owner)")
HOST_FIELD = re.compile(
    r"(?i)(?:\w*_)?(?:hosts?|host_?names?|nodes?|nodenames?|nodelist|addr)|absent_names|NCCL_(?:COMM_ID|HOSTID)"
)
_VERSION_FIELD = re.compile(r"(?i).*(?:version|kernel|driver|nvidia|cuda|cudnn|cublas|nccl$|bios|torch$).*")
_USERS = [
    re.compile(pattern)
    for pattern in (
        rf"[/\\](?:home[0-9s]?|[Uu]sers)[/\\]{{1,2}}(?:[a-z]/)?{_NAME}",
        rf"(?:pytest-of-|torchinductor_){_NAME}",
        rf"(?<![A-Za-z])(?:USER|LOGNAME|USERNAME|[Uu]ser_?[Nn]ame|--user|UserId|entity)[\"']?(?:=|: )[\"']?{_NAME}",
        rf"(?:logged in as: |wandb\.ai/|--user(?:name)? ){_NAME}",
        rf"(?:ssh|scp|sftp|rsync)(?:://| (?:\S{{1,200}} ){{0,6}}?){_NAME}@",
        rf"(?m)(?:^|\) |\[){_NAME}@[\w.-]{{1,253}}(?::[~/]| [~\w]{{1,60}}\])",
        rf"://{_NAME}:\*\*\*@",
    )
]
_HOSTS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![\w.-]){_NAME}:[0-9]{{1,8}}:[0-9]{{1,8}} \[[0-9]",  # NCCL
        rf"\[{_NAME}:[0-9]{{5,8}}(?:\]| *: ?[0-9]:)",  # Open MPI and UCX
        rf"(?m)^[A-Z][a-z]{{2}} [ 0-9]{{2}} [0-9:]{{8}} {_NAME} [\w.-]{{1,40}}[:\[]",  # syslog
        rf"(?i)(?<![a-z])(?:host(?:name)?|node_?name|master[_-]addr|rdzv[_-]endpoint|main_process_ip)"
        rf"[\"']?(?:=|(?<=[\"']): | {{2,12}}: |(?<=name): |(?<=addr): |: (?=[\w.-]{{0,60}}?[0-9]))[\"']?{_NAME}",
        r"\b(ip(?:-[0-9]{1,3}){4})\b",  # AWS
        rf"--(?:master[_-]addr|rdzv[_-]endpoint|main_process_ip|host) {_NAME}",
        rf"://(?:[^/@\s]{{1,200}}@)?{_NAME}",
        rf"(?:ssh|scp|sftp|rsync) (?:\S{{1,200}} ){{0,6}}?[\w.-]{{1,64}}@{_NAME}",
        rf"\w@{_NAME}(?::[~/]| [~\w]{{1,60}}\])",
        rf"(?:connect(?:ed|ing)? to |addresses of |(?:remote|addr|peer)=)[(\[]{_NAME}(?:, |\]?:)[0-9]{{2,5}}\b",
        rf"(?i:connect(?:ed|ing)? to|peer|[io]n node|on host) "
        rf"(?=[\w.-]{{0,60}}?[0-9])(?![0-9a-f]{{4}}:[0-9a-f]*:){_NAME}",
        rf"(?:srun: error: |slurmstepd-|(?:JOB|STEP) [0-9.]{{1,20}} ON |The node '){_NAME}",
        r"(?<![\w.-])(?=[\w.-]{0,100}?[0-9-])"
        r"((?:[a-z0-9-]{1,63}\.){1,6}(?:internal|local|lan|corp|cluster|svc|edu|com|net|org))(?![\w(-]|\.\w)",
    )
]
_NODE_LIST = re.compile(r"(?i)(?:node_?list|--exclude)[\"']?(?:=|: | )[\"']?([\w.,\[\]-]{1,20000})")
_PUBLIC = re.compile(
    r"(?:.*\.)?(?:(?:pytorch|python|pypi|kernel|apache|readthedocs|arxiv|gnu|open-mpi|tensorflow|numpy)\.(?:org|io)"
    r"|(?:nvidia|github|gitlab|microsoft|intel|amd|schedmd|docker|ubuntu|slack|discord|stackoverflow|memtest86)\.com"
    r"|huggingface\.co|hf\.co|(?:wandb|lightning|deepspeed|vllm)\.ai|ray\.io|aka\.ms|memtest\.org)"
)
_NOBODY = re.compile(
    r"localhost.*|none|null|true|false|unknown|[0-9._-]+|.|.*\.(?:py|cc|cpp|cu|[ch]|hpp|so|sh)"
    r"|(?:ana|mini|micro)?(?:conda|forge|mamba)[0-9]?|linuxbrew|public|shared"
)
_ATOM = re.compile(r"[^\W_]+")
_HOST_LIST = re.compile(r"(?<![\w.-])[A-Za-z][\w.-]{0,62}\[[0-9][0-9,-]{0,4000}\]")
_MAIL = re.compile(r"(?<![\w.+-])(?!git@)[\w.+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,6}[A-Za-z]{2,24}\b(?<!\.service)")
_WORDS_OF_CODE = (
    "admin app base build client config data default dev docker env lib lightning local login main master model module"
    " node python root run runner runtime server src step test tmp torch train trainer ubuntu user work worker"
)
_BEFORE = {
    "user": re.compile(
        r"(?i)(?:[/\\](?:home\w?|users?|scratch|data|work)[/\\]{1,2}|~|-of-|torchinductor_"
        r"|(?:user(?:name)?|logname|entity|in as)[\"']?(?:=|: | )[\"']?)$"
    ),
    "host": re.compile(
        r"(?i)(?:@|://|(?:host(?:name)?|node(?:list)?|addr|endpoint)[\"']?(?:=| {0,12}: )[\"']?|-addr |_addr "
        r"|on (?:host|node) |[0-9]{2}:[0-9]{2} )$"
    ),
}
_AFTER = {"user": re.compile(r"@|:\*\*\*@"), "host": re.compile(r":[0-9]+[:\]]|, GPU [0-9]| kernel:")}
_ALSO_HOSTS = ("place", "source")
"""Fields that hold a host among other things."""
_ON = re.compile(r"\b(?:on|On|ON|of) $")
_END_OF_PHRASE = re.compile(r"[.,:;)]|$")


class Addresses:
    """Replaces IP and MAC addresses with aliases, and keeps the addresses of one subnet together."""

    def __init__(self, versions: set[str]) -> None:
        """`versions` are those that look like an address, such as 5.10.60.1."""
        self._versions = versions
        self._subnets: dict[str, dict[str, int]] = {}
        self._aliases: dict[str, str] = {}

    def replace(self, text: str) -> str:
        return _ADDRESS.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        if match["mac"]:
            return self._numbered(match[0].lower(), "02:00:00:00:{:02x}:{:02x}")
        if match["v6"]:
            return self._ipv6(match[0])
        if f"{match[0]}.".startswith(_KEPT) or not _parse(match[0]) or self._is_version(match):
            return match[0]
        if match[0] not in self._aliases:
            subnet, _, host = match[0].rpartition(".")
            hosts = self._subnets.setdefault(subnet, {"": len(self._subnets)})
            hosts[host] = len(hosts) % 256
            self._aliases[match[0]] = f"198.{18 + hosts[''] // 256 % 238}.{hosts[''] % 256}.{hosts[host]}"
        return self._aliases[match[0]]

    def _ipv6(self, text: str) -> str:
        for candidate in (text, text.rpartition(":")[0]):  # a port may follow
            # Without a digit it is more likely C++, as in abc::def.
            if (address := _parse(candidate)) and re.search(r"[0-9]", candidate) and not candidate.startswith("c10"):
                alias = "fe80::{:x}:{:x}" if address.is_link_local else "2001:db8::{:x}:{:x}"
                return text if address.is_loopback else self._numbered(str(address), alias) + text[len(candidate) :]
        return text

    def _numbered(self, address: str, form: str) -> str:
        return self._aliases.setdefault(address, form.format(*divmod(len(self._aliases) + 1, 256)))

    def _is_version(self, match: re.Match[str]) -> bool:
        text, start, end = match.string, match.start(), match.end()
        if _PORT.match(text, end) or match[0] in self._aliases or match[0].startswith("192.168."):
            return False
        before = _BEFORE_A_VERSION.search(text[max(0, start - 70) : start])
        return match[0] in self._versions or bool(before or _AFTER_A_VERSION.match(text, end))


def _parse(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _find_names(labelled: set[tuple[str, str]]) -> tuple[set[str], set[str], set[str]]:
    """Return the names of users and of hosts, and the versions that look like addresses."""
    everything = "\n".join({text for _, text in labelled})
    users = {name for pattern in _USERS for name in pattern.findall(everything)}
    hosts = {name for pattern in _HOSTS for name in pattern.findall(everything)}
    host_lists = set(_NODE_LIST.findall(everything))
    versions: set[str] = set()
    for label, text in labelled:
        if USER_FIELD.fullmatch(label):
            users.add(text)
        elif HOST_FIELD.fullmatch(label):
            host_lists.add(text)
        elif len(text) < 80 and _VERSION_FIELD.fullmatch(label):
            versions.update(re.findall(_IPV4, text))
    for text in host_lists:
        if " " not in text:  # such as "node rank 2"
            hosts.update(host.partition(":")[0] for host in expand_hosts(text))
    return _private_names(users), _private_names(hosts), versions


def _private_names(found: set[str]) -> set[str]:
    names = (each.rstrip("._-").lower() for each in found)
    well_formed = (name for name in names if re.fullmatch(r"[^\W_][\w.-]*", name))
    return {name for name in well_formed if not (_NOBODY.fullmatch(name) or _PUBLIC.fullmatch(name) or _parse(name))}


class Anonymiser:
    """Replaces names and addresses. A name that is also a word, such as `root`, goes only where it is a name."""

    def __init__(self, labelled: Iterable[tuple[str, str]]) -> None:
        users, hosts, versions = _find_names(set(labelled))
        self._addresses = Addresses(versions | set(re.findall(_IPV4, _own_prose())))
        self._taken = users | hosts
        self._aliases: dict[str, str] = {}
        self._mails: dict[str, str] = {}
        fresh_users, self._fresh_hosts = self._fresh("user"), self._fresh("host")
        for name in sorted(hosts, key=lambda name: (len(name), name)):
            short = name.partition(".")[0]
            # Only a name that looks like a node's stands for its full form: `api` or `www` does not.
            if short in hosts or (short != name and re.fullmatch(r"[a-z].*[0-9].*", short)):
                self._aliases[name] = self._aliases[short] = self._aliases.get(short) or next(self._fresh_hosts)
            else:
                self._aliases[name] = next(self._fresh_hosts)
        self._kinds = {name: ["host"] for name in self._aliases}
        for name in sorted(users):
            self._aliases[name] = self._aliases.get(name) or next(fresh_users)
            self._kinds.setdefault(name, []).append("user")
        self._lengths: dict[str, set[int]] = {}
        for name in self._aliases:
            self._lengths.setdefault(_ATOM.findall(name)[0], set()).add(len(name))

    def labelled(self, label: str, text: str) -> str:
        is_a_name = label in _ALSO_HOSTS or USER_FIELD.fullmatch(label) or HOST_FIELD.fullmatch(label)
        return (is_a_name and self._aliases.get(text.lower())) or self.text(text)

    def text(self, text: str) -> str:
        if "@" in text:
            text = _MAIL.sub(self._mail, text)
        if "[" in text:
            text = _HOST_LIST.sub(self._host_list, text)
        parts, done = [], 0
        for atom in _ATOM.finditer(text):
            if (lengths := self._lengths.get(atom[0].lower())) and atom.start() >= done:
                start = atom.start()
                if name := self._name_at(text, start, lengths):
                    parts += [text[done:start], self._aliases[name]]
                    done = start + len(name)
        return self._addresses.replace("".join([*parts, text[done:]]))

    def _fresh(self, kind: str) -> Iterator[str]:
        return (alias for number in itertools.count(1) if (alias := f"{kind}-{number}") not in self._taken)

    def _name_at(self, text: str, start: int, lengths: set[int]) -> str | None:
        for end in sorted((start + length for length in lengths), reverse=True):
            name = text[start:end].lower()
            if end > len(text) or name not in self._aliases or text[end : end + 1].isalnum():
                continue
            is_in_a_compound = len(name) < 3 and {text[start - 1 : start], text[end : end + 1]} & {"-", "_"}
            if not (_is_a_word(name) or is_in_a_compound) or any(
                _stands_as(kind, text, start, end) for kind in self._kinds[name]
            ):
                return name
        return None

    def _mail(self, match: re.Match[str]) -> str:
        user, _, host = match[0].lower().partition("@")
        if user in self._aliases and host in self._aliases:
            return match[0]
        return self._mails.setdefault(match[0].lower(), f"mail{len(self._mails) + 1}@example.invalid")

    def _host_list(self, match: re.Match[str]) -> str:
        hosts = [host.lower() for host in expand_hosts(match[0])]
        if not any(self._kinds.get(host) == ["host"] for host in hosts):
            return match[0]
        for host in hosts:
            self._aliases[host] = self._aliases.get(host) or next(self._fresh_hosts)
            self._kinds.setdefault(host, ["host"])
        return host_list(self._aliases[host] for host in hosts)


def _stands_as(kind: str, text: str, start: int, end: int) -> bool:
    before = text[max(0, start - 40) : start]
    if _BEFORE[kind].search(before) or _AFTER[kind].match(text, end):
        return True
    if kind == "user":
        return text[start:end] == "root" and bool(re.search(r"(?<![\w.])/$", before))
    return bool(_ON.search(before) and _END_OF_PHRASE.match(text, end))


def _is_a_word(name: str) -> bool:
    return name in _vocabulary() or bool(re.fullmatch(r"(?:rank|cuda|eth|ib|gpu)[0-9]", name))


@functools.cache
def _vocabulary() -> set[str]:
    return {*re.findall(r"\b[a-z]+\b", _own_prose().lower()), *_WORDS_OF_CODE.split()}


@functools.cache
def _own_prose() -> str:
    """The causes and their remedies hold the words that a diagnosis must not lose."""
    return (resources.files("stallwart") / "diagnose" / "knowledge" / "causes.toml").read_text("utf-8")
