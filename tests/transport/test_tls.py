"""The cipher of a run's connections."""

import asyncio
import json
from types import SimpleNamespace

import dask.config
import pytest
from distributed.comm import connect, listen

from dask_oarnight.options.request import Request
from dask_oarnight.transport import tls


@pytest.mark.parametrize(
    ("settings", "agreed"),
    [
        ({}, "ECDHE-ECDSA-AES128-GCM-SHA256 TLSv1.2"),
        ({"distributed.comm.tls.min-version": 1.3}, "TLSv1.3"),
    ],
)
def test_the_cipher_is_the_fastest_unless_dasks_settings_choose(tmp_path, settings, agreed):
    folder = SimpleNamespace(request=Request(), certificate=tmp_path / "pem", dask_settings=tmp_path / "json")
    folder.certificate.write_text(tls.new_certificate("run"))
    folder.dask_settings.write_text(json.dumps(settings))
    with dask.config.set(settings):
        by_night = tls.dask_security(folder).get_listen_args("scheduler")
    by_day = tls.dask_security(folder).get_connection_args("client")

    async def hang_up(comm):
        await comm.close()

    async def negotiate():
        async with listen("tls://127.0.0.1", hang_up, **by_night) as listener:
            comm = await connect(listener.contact_address, **by_day)
            await comm.close()
            return " ".join(comm.extra_info["cipher"][:2])

    assert asyncio.run(negotiate()).endswith(agreed)
