"""Replaces network addresses with ones from reserved ranges. Those that shared a subnet still do."""

import ipaddress
import re

_IPV4 = r"(?<![0-9.])(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?![0-9]|\.[0-9])"
_MAC = r"(?<![\w:])(?:[0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}(?![\w:])"
_IPV6 = r"(?<![0-9A-Za-z])(?=[0-9a-fA-F]{1,4}:[0-9a-fA-F]{0,4}:)[0-9a-fA-F:]{6,45}(?!\w|\.[0-9])"
_ADDRESS = re.compile(f"(?P<v4>{_IPV4})|(?P<mac>{_MAC})|(?P<v6>{_IPV6})")
_TELLING = ("127.", "0.", "255.", "172.17.0.1.")
"""These name nobody, and explain failures: loopback, any address, a mask and Docker's bridge."""
_BEFORE_A_VERSION = re.compile(
    r"(?i)(?:[=<>~]=|\.so\.|\bv|(?:version|kernel|linux|wsl2?|bios|agesa|driver|firmware|cudnn|cu1[0-9]|cublas|nccl)"
    r"(?: is| to| from| before| than)?[\s\"':=(_-]{1,30}|\bnvidia[_-][\w-]{1,30}[ =-]{1,30})$"
)
_AFTER_A_VERSION = re.compile(r"-microsoft|\.dist-info|-py[23]|-cp3|-[0-9]+\b|\+")
_PORT = re.compile(r":[0-9]{2,5}\b|<[0-9]+>|[\"'], [0-9]")


class Addresses:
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
        if f"{match[0]}.".startswith(_TELLING) or not _parse(match[0]) or self._is_version(match):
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


def versions_in(text: str) -> list[str]:
    return re.findall(_IPV4, text)


def is_address(text: str) -> bool:
    return _parse(text) is not None


def _parse(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
