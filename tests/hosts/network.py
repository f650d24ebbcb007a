"""Hosts on a switch, and the faults of the network between them.

The switch is a namespace too, and no host has a route beyond it. Faults are made in the switch, so
a host learns of them as a real one does: by silence.
"""

import contextlib
import itertools
import uuid
from ipaddress import ip_network

from tests.hosts.namespace import Namespace

#: By `ipv6`: etcd's network and the peers' own, from the ranges reserved for tests and examples.
_SUBNETS = {False: ("198.18.0.0/16", "198.19.0.0/16"), True: ("2001:db8::/64", "2001:db8:1::/64")}
_BETWEEN_PEERS = 'iifname != "etcd-0" oifname != "etcd-0"'


class Host(Namespace):
    """`addresses[i]` is on its interface `eth<i>`, and `address` is where its peers reach it."""

    def __init__(self, name, hostname, label, addresses):
        super().__init__(hostname)
        self.name, self.hostname = name, hostname
        self.addresses, self.address = addresses, addresses[-1]
        #: Where its cables end in the switch.
        self.ports = [f"{label}-{index}" for index in range(len(addresses))]

    def __repr__(self):
        return f"<Host {self.name} {self.address}>"


class Fault:
    """Lasts until `heal()`, or to the end of a `with` block."""

    def __init__(self, heal):
        self.heal = heal

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.heal()


class Network:
    """A switch with `etcd_host` on it, to which `host()` adds more.

    With `ipv6` there is no IPv4 but loopback. With `split`, hosts reach only etcd over `eth0`, and
    each other over `eth1`. With `double`, they reach each other over both.
    """

    def __init__(self, *, ipv6=False, split=False, double=False):
        self._split = split
        self._subnets = list(map(ip_network, _SUBNETS[ipv6][: 2 if split or double else 1]))
        self._numbers, self._tables = itertools.count(101), itertools.count()
        self._suffix = uuid.uuid4().hex[:8]

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._switch = self._stack.enter_context(contextlib.closing(Namespace("switch")))
            for index in range(len(self._subnets)):
                _ip(self._switch, f"link add net{index} up type bridge mcast_snooping 0")
            self.etcd_host = self._attach("etcd", None, "etcd", [str(self._subnets[0][1])])
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def host(self, name, *, named_by_address=False):
        """A new host. Its host name begins with `name` and does not resolve, unless asked to."""
        number = next(self._numbers)
        addresses = [str(subnet[number]) for subnet in self._subnets]
        hostname = addresses[-1] if named_by_address else None
        return self._attach(name, hostname, f"host{number}", addresses)

    def hosts(self, names):
        return [self.host(name) for name in names]

    def unplug(self, host):
        """Pull its cables. To the others that is a loss of power: silence, with no reset."""
        _ip(self._switch, *(f"link set {port} nomaster" for port in host.ports))
        return Fault(lambda: self.plug(host))

    def plug(self, host):
        commands = [f"link set {port} master net{i}" for i, port in enumerate(host.ports)]
        if self._split and host.name != "etcd":
            commands.append(f"link set {host.ports[0]} type bridge_slave isolated on")
        _ip(self._switch, *commands)

    def cut(self, one, other):
        """Nothing passes between these two, in either direction."""
        return self._rules(
            f"iifname {_ports(one)} oifname {_ports(other)} drop",
            f"iifname {_ports(other)} oifname {_ports(one)} drop",
        )

    def isolate(self, host):
        """Nothing passes between it and any of its peers. It still reaches etcd."""
        return self._rules(
            f"{_BETWEEN_PEERS} iifname {_ports(host)} drop",
            f"{_BETWEEN_PEERS} oifname {_ports(host)} drop",
        )

    def firewall(self, host, port=None):
        """Its peers cannot open connections to it, or to that port of it. It can to them."""
        which = f"tcp dport {port}" if port else ""
        return self._rules(
            f"{_BETWEEN_PEERS} oifname {_ports(host)} {which} tcp flags & (syn | ack) == syn drop"
        )

    def lose(self, percent, host=None):
        """Drop that share of all packets at random, or of those to and from `host`."""
        ends = [f"{end} {_ports(host)}" for end in ("iifname", "oifname")] if host else [""]
        return self._rules(*(f"{end} numgen random mod 100 <= {percent - 1} drop" for end in ends))

    def forget_idle(self, seconds):
        """Between peers, drop the packets of connections that were once idle for so long.

        It does not know the connections that were opened before it.
        """
        there, back = "tcp sport . tcp dport", "tcp dport . tcp sport"
        remember = f"update @known {{ {there} }} update @known {{ {back} }} accept"
        return self._rules(
            f"{_BETWEEN_PEERS} tcp flags & syn == syn {remember}",
            f"{_BETWEEN_PEERS} {there} @known {remember}",
            f"{_BETWEEN_PEERS} meta l4proto tcp drop",
            sets=f"set known {{ typeof {there}; flags dynamic, timeout; timeout {seconds}s; }};",
        )

    def _attach(self, name, hostname, label, addresses):
        host = Host(name, hostname or f"{name}-{self._suffix}", label, addresses)
        self._stack.callback(host.close)
        length = self._subnets[0].prefixlen
        for index, (port, address) in enumerate(zip(host.ports, addresses, strict=True)):
            cable = f"type veth peer name eth{index} netns {host.pid}"
            _ip(self._switch, f"link add {port} up {cable}")
            _ip(host, f"address add {address}/{length} dev eth{index}", f"link set eth{index} up")
        self.plug(host)
        return host

    def _rules(self, *rules, sets=""):
        table = f"table bridge fault{next(self._tables)}"
        chain = "\n".join(["chain passing {", "type filter hook forward priority 0", *rules, "}"])
        self._switch.run("nft", "-f", "-", input=f"{table} {{\n{sets}\n{chain}\n}}\n")
        return Fault(lambda: self._switch.run("nft", f"delete {table}"))


def _ip(namespace, *commands):
    namespace.run("ip", "-batch", "-", input="\n".join(commands) + "\n")


def _ports(host):
    return "{ " + ", ".join(f'"{port}"' for port in host.ports) + " }"
