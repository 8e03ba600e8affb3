"""Reviewing the output of a Command, with the page's server in this process."""

import argparse
import threading
from contextlib import closing, contextmanager

import httpx

from structgen.cli import review
from structgen.client.batch.review.desk import Desk
from structgen.client.batch.review.server import ReviewServer
from structgen.client.batch.write.output import OutputFile


@contextmanager
def sitting(command, audit=None):
    """The desk of a command's output. Afterwards the output shows its verdicts."""
    with closing(OutputFile.of_job(str(command.output))) as output:
        yield Desk(output, str(command.output), audit, print)
        output.catch_up(print)


@contextmanager
def serving(command, audit=None):
    """The page's address."""
    with sitting(command, audit) as desk, ReviewServer(desk, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.url
        finally:
            server.shutdown()


def api(url):
    """A client that calls the server as the page at this address does."""
    base, token = url.split("#")
    return httpx.Client(base_url=f"{base}api", headers={"Authorization": f"Bearer {token}"}, verify=False)


def run_review(*arguments):
    parser = argparse.ArgumentParser()
    review.add_arguments(parser)
    return review.run(parser.parse_args(list(map(str, arguments))))
