"""A core that stops answering is noticed."""

import asyncio
from unittest.mock import Mock

import pytest

from structgen.engine.config import EngineConfig
from structgen.engine.errors import UnavailableError
from structgen.engine.ipc import client
from structgen.engine.ipc.messages import CoreInfo


def test_silent_core_is_first_stuck_and_then_given_up(monkeypatch):
    link = Mock()
    monkeypatch.setattr(client, "ProcessLink", link)
    monkeypatch.setattr(client, "_HEARTBEAT_S", 0.01)

    async def watch():
        core = client.CoreClient(EngineConfig(watchdog_timeout=0.2), own_process=True)
        link.call_args.args[1](Mock(CoreInfo))
        await core.started()
        with pytest.raises(UnavailableError, match="--watchdog-timeout"):
            await core.call("flush_cache")
        assert core.stuck
        assert [updates async for updates in core.updates()] == []
        assert core.ending == await core.ended()

    asyncio.run(watch())
