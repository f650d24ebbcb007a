"""A program written against the release finds all that it used, and can use it in the same way."""

import asyncio
import json
import sys

import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from asyncrdzv import ConfigError
from tests.compatibility import surface
from tests.support import form, node, start, status_when

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """What a caller of `old` could trip over in `new`."""
    if new is None:
        return ["it is gone"]
    if old["kind"] != new["kind"]:
        return [f"{old['kind']} became {new['kind']}"]
    faults, added = [], {each["name"]: each for each in new.get("parameters", [])}
    for place, was in enumerate(old.get("parameters", [])):
        name, now = was["name"], added.pop(was["name"], None)
        if now is None:
            faults.append(f"{name} is gone")
        elif now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD") or (
            was["kind"] in POSITIONAL and new["parameters"].index(now) != place
        ):
            faults.append(f"{name} has moved")
        elif was["default"] not in (None, now["default"]):
            faults.append(f"{name} has another default")
    for name, now in added.items():
        if now["default"] is None and not now["kind"].startswith("VAR_"):
            faults.append(f"{name} is new and required")
    return faults


def test_every_released_name_signature_command_and_flag_is_still_there(any_release):
    old, new = json.loads(any_release.python(surface.__file__)), surface.surface()
    assert old.keys() >= {
        *("Rendezvous", "BlockingStore.add", "Status.spares", "JoinTimeoutError is a TimeoutError"),
        *("run_elastic", "ElasticSampler.weight", "LocalEtcd.members[0].kill"),
        *("asyncrdzv --version", "asyncrdzv evict", "asyncrdzv reset --force"),
    }
    assert {name: faults for name in old if (faults := breaks(old[name], new.get(name)))} == {}


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda b, a, *, c=2: None, ["a has moved", "b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=1, *, c=3: None, ["c has another default"]),
        (lambda a, b=1, *, d: None, ["c is gone", "d is new and required"]),
        (asyncio.sleep, ["function became coroutine"]),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(new, faults):
    assert breaks(surface.function(lambda a, b=1, *, c=2: None), surface.function(new)) == faults


@pytest.mark.slow
def test_every_released_key_of_rdzv_conf_is_still_taken(released, url):
    listing = "from asyncrdzv.torch._conf import _ALIASES as a, _IGNORED as i, _KEYS as k"
    keys = released.python("-c", f"{listing}; print(*k, *a, *i)").split()
    assert {"last_call_timeout", "lease_ttl", "is_host"} <= set(keys)

    def handler(**conf):
        parameters = RendezvousParameters("asyncrdzv", url, "job", 3, 3, **conf)
        return get_rendezvous_handler(parameters)

    def complaint(key):
        try:
            handler(**{key: "http" if key == "protocol" else "3"}).shutdown()
        except ConfigError as error:
            return str(error)
        return ""

    for key in keys:
        # "3" is no file, and the URL has a prefix already. Such keys only have to be known.
        lenient = any(word in key for word in ("cert", "key", "prefix"))
        assert "has no key" not in complaint(key) if lenient else not complaint(key)
    assert "has no key" in complaint("never_a_key")


def released_part(new, old):
    """`new`, without the fields that `old` does not have."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: released_part(new[name], old[name]) for name in new if name in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(released_part, new, old))
    return new


async def test_the_command_prints_the_released_json(released, url):
    async def printed(env, *arguments):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "asyncrdzv._cli", "--json", "--url", url, *arguments),
            env=env,
            stdout=asyncio.subprocess.PIPE,
        )
        if arguments[0] == "watch":
            event = json.loads(await process.stdout.readline())
            process.kill()
            await process.wait()
            return event | {"time": type(event["time"]), "revision": type(event["revision"])}
        return json.loads((await process.communicate())[0])

    async def session(env):
        """A job with a member, one that has gone and a spare, so that every field has a value."""
        nodes, _ = await form(url, "abc", 2, meta={"gpu": "0"})
        await nodes[2].leave()
        spare = await start(node(url, "spare", 2, 3).join())
        await status_when(url, lambda status: status.spares and status.coordinator)
        outputs = [
            await printed(env, *command.split())
            for command in (
                *("status", "status job", "watch job"),
                *("evict job b", "finish job", "reset job --force"),
            )
        ]
        await asyncio.gather(spare, return_exceptions=True)
        for status in (outputs[0][0], outputs[1], outputs[2]["status"]):
            assert status["fencing_token"] > 0
            status["fencing_token"] = None
            assert status["coordinator"] in ("a", "b", "spare")
            status["coordinator"] = None
        return outputs

    old, new = await session(released.env), await session(None)
    assert all(old[1][name] for name in ("nodes", "gone", "spares", "change"))
    assert released_part(new, old) == old
