"""Ports that only this machine can reach."""

import socket
from typing import Any

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def loopback_store() -> Any:
    """torch's rendezvous store. Left to itself it listens on every interface, whatever host it is given."""
    from torch.distributed import TCPStore

    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    # In torch 2.6, only the server without libuv takes a socket that is already open.
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": False}
    return TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach(), **options)
