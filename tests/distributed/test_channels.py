import os
import pickle
import socket

import numpy as np
import pytest

from fedcvr_ray.distributed.channels import Connection, Message, SocketChannel, serve_on_socket


def test_arrays_of_any_size_and_layout_come_back_whole_and_apart():
    channel = SocketChannel(serve_on_socket(lambda message: Message.for_socket(message.value())))
    large = np.random.default_rng(0).normal(size=(1500, 700))
    for sent in (large, large.T, large[:, ::2], large[:2], large[:0], large.astype("f4")):
        back, text = channel.send(Message.for_socket((sent, "text"))).wait().value()
        np.testing.assert_array_equal(back, sent, strict=True)
        assert text == "text" and back.flags.writeable and not np.shares_memory(back, large)


@pytest.mark.parametrize("share_sent", [0, 0.0001, 0.5])
def test_an_end_that_dies_within_a_message_is_told_as_such(share_sent):
    ours, theirs = socket.socketpair()
    whole = pickle.dumps(tuple(Message.for_socket(np.zeros(10_000))), 5)
    with theirs:
        os.write(theirs.fileno(), whole[: int(share_sent * len(whole))])
    with pytest.raises(EOFError):
        Connection(ours).receive()
