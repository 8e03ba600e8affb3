"""The pipe between the front end and the core."""

import os
import pickle
from multiprocessing import Pipe

from structgen.engine.ipc.channel import Channel


def test_large_and_small_messages_arrive_in_order_with_what_they_share():
    ours, theirs = Pipe()
    prompt = list(range(100_000))
    sender, receiver = Channel(ours), Channel(theirs)
    for message in ("first", [prompt] * 500, "last"):
        sender.send(message)
    messages = iter(receiver)
    first, large, last = next(messages), next(messages), next(messages)
    assert (first, large[0], last) == ("first", prompt, "last")
    assert large[0] is large[499]
    for channel in (sender, receiver):
        channel.flush(10)
        assert not channel.is_writing
    ours.close()
    assert list(messages) == []


def test_a_message_that_is_cut_short_ends_the_channel():
    ours, theirs = Pipe()
    os.write(ours.fileno(), pickle.dumps("whole") + pickle.dumps(list(range(1000)))[:-50])
    ours.close()
    receiver = Channel(theirs)
    assert list(receiver) == ["whole"]
    receiver.flush(10)
