"""An observer's view of a job, which is updated one node at a time."""

import random
from collections import namedtuple

import attrs

from asyncrdzv._etcd import parse_url
from asyncrdzv._job import view
from asyncrdzv._job.view import JobView
from asyncrdzv._protocol.records import Member, Round, Settings, encode
from asyncrdzv._rendezvous import JobHandle

JOB = JobHandle(parse_url("etcd://127.0.0.1:1"), "job")
Entry = namedtuple("Entry", "key value lease create_revision mod_revision")


class Scene:
    """A job's keys, and a view that has seen each write to them."""

    def __init__(self):
        self.keys, self.members, self.revision, self.token = {}, {}, 0, 0
        self.view = JobView(JOB, {})
        self.write(JOB.keys.run, Settings(1, 16_384))

    def write(self, key, record, lease=1):
        self.revision += 1
        entry = Entry(key, encode(record.dump()) if record else b"", lease, 1, self.revision)
        self.keys[key] = entry
        if record is None:
            del self.keys[key]
        list(self.view.apply(entry, record is None))
        return self.view.status()

    def join(self, name, host=""):
        member = self.members[name] = Member(name, self.revision + 1, host)
        self.write(JOB.keys.member(name), member, member.registration)

    def rejoin(self, name):
        member = attrs.evolve(self.members[name], gave_up=self.token)
        self.write(JOB.keys.member(name), member, member.registration)

    def die(self, name):
        del self.members[name]
        self.write(JOB.keys.member(name), None)

    def commit(self, names):
        self.write(JOB.keys.round, Round(1, tuple(self.members[n].roster_entry for n in names)))
        self.token = self.revision


def test_it_agrees_with_a_fresh_list_after_every_write():
    for seed in range(20):
        rng, scene = random.Random(seed), Scene()
        for _ in range(100):
            names, kind = sorted(scene.members), rng.random()
            if kind < 0.4 or not names:
                scene.join(rng.choice("abcdefgh"), rng.choice("xy"))
            elif kind < 0.9:
                rng.choice([scene.rejoin, scene.die])(rng.choice(names))
            else:
                scene.commit(rng.sample(names, rng.randint(1, len(names))))
            # A list cannot tell the hosts of those that have gone.
            kept, fresh = (
                attrs.evolve(status, gone=[(node.node_id, node.rank) for node in status.gone])
                for status in (scene.view.status(), JobView(JOB, scene.keys).status())
            )
            assert kept == fresh


def test_a_regroup_builds_a_constant_number_of_records_for_each_node(monkeypatch):
    built, node_of = [], view.node_of
    monkeypatch.setattr(view, "node_of", lambda *args: built.append(1) or node_of(*args))
    scene, names = Scene(), [f"{each:04}" for each in range(500)]
    for step in (scene.join, scene.rejoin):
        for name in names:
            step(name)
        scene.commit(names)
    assert len(built) == 6 * len(names)
    assert [node.node_id for node in scene.view.status().nodes] == names
