"""Format 1, as literal bytes. Every release must read these; add to them, and never change them."""

import json

import pytest

from asyncrdzv import Change, Job, Node, Store
from asyncrdzv._protocol.records import (
    Changes,
    DamagedError,
    Departure,
    Member,
    Ousted,
    Round,
    Settings,
    decode,
    encode,
)
from tests.support import Raw

A = (
    '"node_id":"a/é","registration":"a1","host":"h","meta":{"k":"v"},"lifeline":"::1:9",'
    '"gave_up":0,"master":"h:8"'
)
B = '"node_id":"b","registration":"b2","host":"h","meta":{},"lifeline":"","gave_up":0,"master":""'
CAUSE = '{"state":"outdated","reason":"left","nodes":[{' + B + ',"rank":1}]}'
JOB = {
    "control/run": (Settings, '{"format":1,"min_nodes":1,"max_nodes":4,"node_unit":1}'),
    "control/coordinator": (Member, "{" + A + "}"),
    "control/round": (
        Round,
        '{"number":3,"master":"h:8","roster":[["a/é","a1","::1:9"],["b","b2",""]]}',
    ),
    "control/change": (Changes, '{"token":777,"causes":[' + CAUSE + "]}"),
    "control/ousted": (Ousted, '{"how":"evicted","registrations":["c3"]}'),
    "members/a%2Fé": (Member, "{" + A + "}"),
    "left/b2": (Departure, '{"how":"left","registration":"b2","token":777}'),
    "evicted/c3": (Departure, '{"how":"evicted","registration":"c3","token":0}'),
}
WHOLE_HOSTS = {
    "run": (
        Settings,
        '{"format":1.1,"min_nodes":2,"max_nodes":4,"node_unit":1,"nodes_per_host":2}',
    ),
    "member": (
        Member,
        "{" + B.replace('"lifeline', '"host_id":"x","local_rank":0,"lifeline') + "}",
    ),
}
STORE = [
    ("values/a/b%23%25#value", b"raw:\0text"),
    ("values/n#value", b"int:10"),
    ("values/n#value+5", b""),
    ("values/n#value+5", b""),
    ("values/n#value+-1", b""),
    ("values/n#woken", b""),
    ("values/big#value", b"split:2 0a"),
    ("values/big#~0a/000", b"first "),
    ("values/big#~0a/001", b"second"),
    ("values/q#queue/ff", b"raw:older"),
    ("values/q#queue/00", b"split:1 0b"),
    ("pieces/0b/000", b"newer"),
]


@pytest.mark.parametrize(("kind", "text"), (JOB | WHOLE_HOSTS).values(), ids=JOB | WHOLE_HOSTS)
def test_records_are_written_as_they_are_read_and_ignore_unknown_fields(kind, text):
    assert encode(kind.load(json.loads(text) | {"later": 1}).dump()) == text.encode()


@pytest.mark.parametrize(
    "fields",
    [
        *({"master": each} for each in ("h", "h:", ":8", "h:x", 8, None)),
        *({"roster": each} for each in ([], "abc", ["abc"], [dict.fromkeys("abc")], [["a", "a1"]])),
        *({"roster": [line]} for line in ([1, "a1", ""], ["a", 161, ""], ["a", "a1", None])),
        {"roster": [["a", "a1", ""], ["b", "a1", ""]]},
    ],
    ids=str,
)
def test_a_round_with_one_bad_field_is_damaged(fields):
    sound = {"number": 1, "roster": [["a", "a1", "", "a later column"]]}
    assert decode(Round.load, b"round", encode(sound)).ranks == {0xA1: 0}
    with pytest.raises(DamagedError):
        decode(Round.load, b"round", encode(sound | fields))


async def test_a_stored_job_opens(url):
    raw, token = Raw(url), 0
    for key, (_, text) in JOB.items():
        await raw.put(f"jobs/my%2Fjob/{key}", text.replace("777", str(token)).encode())
        if key == "control/round":
            token = (await raw.list())["jobs/my%2Fjob/control/round"].mod_revision
    status, b = await Job(url, "my/job").status(), Node("b", 1, "h", {})
    assert (status.state, status.round, status.fencing_token) == ("outdated", 3, token)
    assert (status.nodes, status.gone) == ((Node("a/é", 0, "h", {"k": "v"}),), (b,))
    assert (status.coordinator, status.change) == ("a/é", Change("left", (b,)))


async def test_a_stored_store_opens(url):
    for key, value in STORE:
        await Raw(url).put(f"stores/my%2Fstore/{key}", value)
    store = Store(url, prefix="my/store")
    assert await store.list_keys() == ["a/b#%", "big", "n"]
    assert await store.multi_get(["a/b#%", "big", "n"]) == [b"\0text", b"first second", b"19"]
    assert [await store.queue_pop("q"), await store.queue_pop("q")] == [b"older", b"newer"]
