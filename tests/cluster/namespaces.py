"""Several hosts on one machine: a network namespace and a host name for each, joined by a bridge in another."""

import os
import shutil
import subprocess
import uuid

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Hosts:
    """Nothing is added to the machine's own network namespace."""

    def __init__(self, count):
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("needs root and iproute2, for network namespaces")
        self._prefix = f"stallwart-{uuid.uuid4().hex[:8]}"
        self._made = []
        try:
            self.switch = self._add("switch")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        ip("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")
        self.names = [f"node{index}" for index in range(count)]
        for index, name in enumerate(self.names):
            own = self._add(name)
            ip("-n", own, "link", "add", "eth0", "type", "veth", "peer", "name", name, "netns", self.switch)
            ip("-n", own, "address", "add", f"{self.address(index)}/24", "dev", "eth0")
            ip("-n", own, "link", "set", "eth0", "up")
            ip("-n", self.switch, "link", "set", name, "master", "bridge0", "up")

    def _add(self, name):
        ip("netns", "add", namespace := f"{self._prefix}-{name}")
        self._made.append(namespace)
        ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def namespace(self, index):
        return f"{self._prefix}-{self.names[index]}"

    @staticmethod
    def address(index):
        return f"192.0.2.{index + 1}"  # reserved for documentation

    def on(self, index, command):
        """Return the command as it runs on that host, where every host's name resolves. It keeps its pid."""
        lines = [f"{self.address(number)} {name}" for number, name in enumerate(self.names)]
        script = (
            'hostname "$1" && hosts=$(mktemp) && echo "$2" > "$hosts" && mount --bind "$hosts" /etc/hosts '
            '&& rm "$hosts" && shift 2 && GLOO_SOCKET_IFNAME=eth0 exec "$@"'
        )
        enter = ["ip", "netns", "exec", self.namespace(index), "unshare", "--uts", "sh", "-c", script, "sh"]
        return [*enter, self.names[index], "\n".join(["127.0.0.1 localhost", *lines]), *map(str, command)]

    def unplug(self, index):
        """The host sees its link go down."""
        ip("-n", self.switch, "link", "set", self.names[index], "down")

    def isolate(self, index):
        """Its packets are lost in the switch, and its link stays up."""
        ip("-n", self.switch, "link", "set", self.names[index], "nomaster")

    def close(self):
        for namespace in self._made:
            ip("netns", "delete", namespace)
