"""An etcd that is set up as docs/operations.md says: a user whose role has one prefix."""

from aetcd import rpc

from tests.support import Raw

PASSWORD = "hunter2"


async def enable_auth(url):
    """Add the users root and trainer. The second may touch only /team/."""
    raw = Raw(url)
    rights = rpc.Permission(permType=rpc.Permission.READWRITE, key=b"/team/", range_end=b"/team0")
    for user in ("root", "trainer"):
        await raw.call("auth", "UserAdd", rpc.AuthUserAddRequest(name=user, password=PASSWORD))
        await raw.call("auth", "RoleAdd", rpc.AuthRoleAddRequest(name=user))
        await raw.call("auth", "UserGrantRole", rpc.AuthUserGrantRoleRequest(user=user, role=user))
    grant = rpc.AuthRoleGrantPermissionRequest(name="trainer", perm=rights)
    await raw.call("auth", "RoleGrantPermission", grant)
    await raw.call("auth", "AuthEnable", rpc.AuthEnableRequest())


def as_user(url, user="trainer"):
    return url.replace("://", f"://{user}:{PASSWORD}@", 1) + "/team"
