"""Finds the names of users and hosts, by the field that holds them or the words around them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwart.privacy.addresses import is_address, versions_in
from stallwart.scheduler.slurm import expand_hosts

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


@dataclass
class Sightings:
    users: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    versions: set[str] = field(default_factory=set)

    def look_at(self, labelled: Iterable[tuple[str, str]]) -> None:
        distinct = set(labelled)
        for label, text in distinct:
            if USER_FIELD.fullmatch(label):
                self._add(self.users, [text])
            elif HOST_FIELD.fullmatch(label):
                self._add_host_list(text)
            elif len(text) < 80 and _VERSION_FIELD.fullmatch(label):
                self.versions.update(versions_in(text))
        everything = "\n".join({text for _, text in distinct})
        for names, patterns in ((self.users, _USERS), (self.hosts, _HOSTS)):
            for pattern in patterns:
                self._add(names, set(pattern.findall(everything)))
        for text in set(_NODE_LIST.findall(everything)):
            self._add_host_list(text)

    def _add_host_list(self, text: str) -> None:
        if " " not in text:  # such as "node rank 2"
            self._add(self.hosts, [host.partition(":")[0] for host in expand_hosts(text)])

    @staticmethod
    def _add(names: set[str], found: Iterable[str]) -> None:
        for name in (each.rstrip("._-").lower() for each in found):
            is_name = re.fullmatch(r"[^\W_][\w.-]*", name) and not _NOBODY.fullmatch(name)
            if is_name and not _PUBLIC.fullmatch(name) and not is_address(name):
                names.add(name)
