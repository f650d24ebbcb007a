"""Names the cause when TLS is set up wrongly, which gRPC reports like any outage."""

import asyncio
import contextlib
import ssl

from asyncrdzv._etcd.url import Cluster, Endpoint

_PROBE_SECONDS = 2


async def diagnose(cluster: Cluster, endpoint: Endpoint) -> str | None:
    """What is wrong between this URL and this endpoint, if that can be told for sure."""
    if not cluster.tls:
        anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
        answer = await _ask(endpoint, anyone)
        if isinstance(answer, bytes) or _is_alert(answer):
            return "speaks TLS, but the URL asks for plain text; begin it with etcds://"
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if cluster.cacert:
            context.load_verify_locations(cluster.cacert)
        else:
            context.load_default_certs()
        if cluster.cert:
            context.load_cert_chain(cluster.cert, cluster.key, password="")
    except OSError:
        return (
            "cannot be reached with these files; cacert, cert and key must be PEM, with a key "
            "that is not encrypted and belongs to the certificate"
        )
    answer = await _ask(endpoint, context)
    if isinstance(answer, ssl.SSLCertVerificationError):
        return (
            f"has a certificate that fails verification ({answer.verify_message}); set cacert= to "
            "the CA that signed it, and use a host name that it lists"
        )
    if _is_alert(answer):
        return "wants a client certificate from a CA that it trusts; check cert= and key="
    if isinstance(answer, OSError):
        plain = await _ask(endpoint, None)
        if isinstance(plain, bytes) and b"etcdserver" in plain:
            return "speaks plain text, but the URL asks for TLS; begin it with etcd://"
    return None


def _is_alert(answer: object) -> bool:
    return isinstance(answer, ssl.SSLError) and "ALERT" in (answer.reason or "")


async def _ask(endpoint: Endpoint, context: ssl.SSLContext | None) -> bytes | OSError:
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            reader, writer = await asyncio.open_connection(
                endpoint.host, endpoint.port, ssl=context
            )
            with contextlib.ExitStack() as stack:
                stack.callback(writer.transport.abort)
                writer.write(b"GET /version HTTP/1.0\r\n\r\n")
                return await reader.read(4096)
    except OSError as error:
        return error
