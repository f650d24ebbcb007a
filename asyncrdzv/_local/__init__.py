"""A private etcd: find the program, start it, stop it."""

from asyncrdzv._local.cluster import OPEN_TO_ALL, LocalEtcd, custom_etcd, served_etcd
from asyncrdzv._local.member import LocalMember

__all__ = ["OPEN_TO_ALL", "LocalEtcd", "LocalMember", "custom_etcd", "served_etcd"]
