"""Keep the tests on loopback: torch's rendezvous store listens on every interface, whatever host it is given."""

import os

from paritycheck.hooks.boot.imports import ImportWatcher

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def _bind_stores(torch):
    import socket

    store = torch.distributed.TCPStore
    initialize, serving = store.__init__, set()

    def on_loopback(self, *args, **kwargs):
        given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | kwargs
        if given.get("is_master") and given.get("master_listen_fd") is None and given["port"] not in serving:
            listener = socket.create_server(("127.0.0.1", given["port"]))
            port = listener.getsockname()[1]
            serving.add(port)
            kwargs |= {"master_listen_fd": listener.detach(), "use_libuv": False}
            if "port" in kwargs:
                kwargs["port"] = port
            else:
                args = (args[0], port, *args[2:])
        initialize(self, *args, **kwargs)

    store.__init__ = on_loopback


ImportWatcher().when_imported("torch", _bind_stores)
