"""Inside a sandbox without a network, joins a loopback port to a Unix socket and runs a program.

It is run as `relay.py PORT SOCKET PROGRAM...`, by whichever Python the sandbox has.
"""

import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress


def carry(client: socket.socket, socket_path: str) -> None:
    """Copy bytes both ways, until the server has closed its side or either side fails."""
    with suppress(OSError), client, socket.socket(socket.AF_UNIX) as server:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.connect(socket_path)
        other_end = {client: server, server: client}
        while server in other_end:
            readable, _, _ = select.select(list(other_end), [], [])
            for source in readable:
                data = source.recv(2**16)
                if data:
                    other_end[source].sendall(data)
                else:
                    other_end.pop(source).shutdown(socket.SHUT_WR)


def serve(listener: socket.socket, socket_path: str) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=carry, args=(client, socket_path)).start()


def main(port: str, socket_path: str, *argv: str) -> None:
    listener = socket.socket()
    listener.bind(("127.0.0.1", int(port)))
    listener.listen(socket.SOMAXCONN)
    # Forking twice leaves the program without a child that it has not started.
    child = os.fork()
    if not child:
        if not os.fork():
            serve(listener, socket_path)
        os._exit(0)
    os.waitpid(child, 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
