"""The program that runs extractions. Each comes on a socket of its own, and is abandoned when that closes."""

import asyncio
import functools
import json
import resource
import signal
import socket
import sys
from contextlib import aclosing, suppress

from structgen.client.async_client import cancel_all
from structgen.engine.wire.validation import parse
from structgen.host.priority import lower_thread_priority
from structgen.server.extract.cpu_limit import CpuLimit, overrun
from structgen.server.extract.extractions import Extractions
from structgen.server.extract.hosted_client import HostedClient, ServerTransport, TooCostlyError
from structgen.server.extract.link import Begin, Link, Record, TooCostly
from structgen.server.extract.wire import ExtractRequest, reply_of
from structgen.server.responses import as_engine_error, json_bytes

MAX_MEMORY_BYTES = 2 << 30


@functools.lru_cache(maxsize=4)
def _extractions(server: str, max_chunks: int) -> Extractions:
    return Extractions(max_chunks)


async def _extract(link: Link, transport: ServerTransport, begin: Begin, body: bytes) -> None:
    client = HostedClient(
        transport, _extractions(begin.server, begin.max_chunks), CpuLimit(begin.seconds, is_alone=begin.is_alone)
    )
    try:
        request = client.step(lambda: parse(ExtractRequest, json.loads(body.decode("utf-8-sig"))))
        async with aclosing(client.results(request)) as results:
            async for result in results:
                link.send(Record(result.partial), json_bytes(client.step(reply_of, result, client.notices)))
                await link.drain()
    except (TooCostlyError, MemoryError):
        link.send(TooCostly())
    except Exception as error:
        if not isinstance(error, ConnectionError):
            link.send(as_engine_error(error))


async def _attend(end: socket.socket) -> None:
    link = await Link.open(end)
    transport, work = ServerTransport(link), []
    try:
        while (received := await link.receive())[0] is not None:
            if isinstance(received[0], Begin):
                if received[0].is_alone:
                    lower_thread_priority()
                work.append(asyncio.create_task(_extract(link, transport, *received)))
            else:
                transport.deliver(*received)
    finally:
        link.close()
        await cancel_all(work)


async def _serve(server: socket.socket) -> None:
    loop, tasks = asyncio.get_running_loop(), set()
    orphaned = asyncio.Event()

    def accept() -> None:
        mark, descriptors, *_ = socket.recv_fds(server, 1, 1)
        if not mark:
            orphaned.set()
        for descriptor in descriptors:
            tasks.add(task := loop.create_task(_attend(socket.socket(fileno=descriptor))))
            task.add_done_callback(tasks.discard)

    loop.add_reader(server, accept)
    await orphaned.wait()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The operator's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, overrun)
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
