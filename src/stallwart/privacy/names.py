"""Replaces users, hosts and addresses, each always with the same alias."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from importlib import resources

from stallwart.privacy.addresses import Addresses, versions_in
from stallwart.privacy.sightings import HOST_FIELD, USER_FIELD, Sightings
from stallwart.scheduler.slurm import expand_hosts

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


class Anonymiser:
    """A name that is also a word, such as `root` or `gpu`, is replaced only where it stands as a name."""

    def __init__(self, labelled: Iterable[tuple[str, str]]) -> None:
        seen = Sightings()
        seen.look_at(labelled)
        self._addresses = Addresses(seen.versions | set(versions_in(_own_prose())))
        self._taken = seen.users | seen.hosts
        self._aliases: dict[str, str] = {}
        self._mails: dict[str, str] = {}
        users, hosts = self._fresh("user"), self._fresh("host")
        for name in sorted(seen.hosts, key=lambda name: (len(name), name)):
            short = name.partition(".")[0]
            # Only a name that looks like a node's stands for its full form: `api` or `www` does not.
            if short in seen.hosts or (short != name and re.fullmatch(r"[a-z].*[0-9].*", short)):
                self._aliases[name] = self._aliases[short] = self._aliases.get(short) or next(hosts)
            else:
                self._aliases[name] = next(hosts)
        self._kinds = {name: ["host"] for name in self._aliases}
        for name in sorted(seen.users):
            self._aliases[name] = self._aliases.get(name) or next(users)
            self._kinds.setdefault(name, []).append("user")
        self._fresh_hosts = hosts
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
        numbers = sorted({int(self._aliases[host].partition("-")[2]) for host in hosts})
        runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        return "host-[" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "]"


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
    """The causes and their remedies use the very words that a diagnosis must not lose."""
    return (resources.files("stallwart") / "diagnose" / "knowledge" / "causes.toml").read_text("utf-8")
