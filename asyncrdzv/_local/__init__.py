"""A private etcd: find the program, start it, stop it."""

from asyncrdzv._local.cluster import LocalEtcd, custom_etcd
from asyncrdzv._local.member import LocalMember

__all__ = ["LocalEtcd", "LocalMember", "custom_etcd"]
