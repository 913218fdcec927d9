"""An HTTP proxy in front of the tests' S3 server, which logs requests and adds delay and faults.

`proxy.hook(request)` may give a Reply to send in the server's place, or one of these words:

    reset    close the connection, and tell the server nothing
    lost     pass the request on, and close the connection without the answer
    cut      close it halfway through the answer's body
    stall    say nothing, until the client gives up
    corrupt  flip a bit in the request's body
"""

import contextlib
import os
import socket
import threading
import time
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote


class Request(NamedTuple):
    number: int
    method: str
    key: str
    query: dict
    headers: dict  # with names in lower case


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def error(status, code, more=""):
    return Reply(status, f"<Error><Code>{code}</Code>{more}</Error>".encode())


def receive(stream, size):
    content = bytearray()
    while len(content) < size:
        if not (more := stream.recv(size - len(content))):
            raise ConnectionError
        content += more
    return content


def receive_until(stream, end):
    """Leaves what follows `end` in the socket."""
    content = b""
    while not content.endswith(end):
        if not (ahead := stream.recv(4096, socket.MSG_PEEK)):
            raise ConnectionError
        found = (content + ahead).find(end)
        content += receive(stream, len(ahead) if found < 0 else found + len(end) - len(content))
    return content


def receive_head(stream):
    first, *lines = receive_until(stream, b"\r\n\r\n").decode("latin-1").split("\r\n")[:-2]
    fields = (line.split(":", 1) for line in lines)
    return first, {name.lower(): value.strip() for name, value in fields}


def send_head(stream, first, headers):
    lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    stream.sendall("\r\n".join(lines).encode("latin-1"))


def receive_chunks(stream):
    content = b""
    while size := int(receive_until(stream, b"\r\n"), 16):
        content += receive(stream, size + 2)[:-2]
    receive(stream, 2)
    return content


def relay(source, sink, size):
    """Without a copy, so that a benchmark measures the program."""
    if size < 1 << 16:
        sink.sendall(receive(source, size))
        return
    read_end, write_end = os.pipe()
    try:
        while size > 0:
            if not (held := os.splice(source.fileno(), write_end, size)):
                raise ConnectionError
            size -= held
            while held > 0:
                held -= os.splice(read_end, sink.fileno(), held)
    finally:
        os.close(read_end)
        os.close(write_end)


class Proxy:
    def __init__(self, server_port, address="127.0.0.1"):
        self.server_port = server_port
        self.listener = socket.create_server((address, 0), backlog=256)
        self.url = f"http://{address}:{self.listener.getsockname()[1]}"
        self.hook = lambda request: None
        self.delay = 0  # seconds added to each request
        self.requests = []
        self.connections = 0
        self.busy = 0  # requests under way
        self.changed = threading.Condition()
        threading.Thread(target=self.accept, daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def drain(self):
        """Waits until the server has done what a killed client had asked of it."""
        with self.changed:
            assert self.changed.wait_for(lambda: self.busy == 0, timeout=120)

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                self.connections += 1
                threading.Thread(target=self.serve, args=[client], daemon=True).start()

    def connect(self):
        server = socket.create_connection(("127.0.0.1", self.server_port))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server

    def serve(self, client):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = []  # its connection, for as long as it keeps that open
        with client, contextlib.suppress(OSError):
            while True:
                first, headers = receive_head(client)
                method, target, _ = first.split()
                path, _, query = target.partition("?")
                key = unquote("".join(path.split("/", 2)[2:]))
                with self.changed:
                    query = dict(parse_qsl(query, keep_blank_values=True))
                    request = Request(len(self.requests), method, key, query, dict(headers))
                    self.requests.append(request)
                    self.busy += 1
                try:
                    time.sleep(self.delay)
                    self.exchange(client, server, first, headers, self.hook(request))
                finally:
                    with self.changed:
                        self.busy -= 1
                        self.changed.notify_all()
        for connection in server:
            connection.close()

    def exchange(self, client, kept, first, headers, fault):
        size = int(headers.get("content-length", 0))
        is_head = first.startswith("HEAD")
        if headers.pop("expect", None):
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        while fault == "stall" and client.recv(1 << 16):
            pass
        if fault in ("reset", "stall"):
            raise ConnectionError
        if isinstance(fault, Reply):
            receive(client, size)
            fields = {"content-length": len(fault.body)} | dict(fault.headers)
            send_head(client, f"HTTP/1.1 {fault.status} Fault", fields)
            client.sendall(b"" if is_head else fault.body)
            return
        if not kept:
            kept.append(self.connect())
        server = kept[0]
        send_head(server, first, headers)
        if fault == "corrupt" and size > 0:
            server.sendall(bytes([receive(client, 1)[0] ^ 1]))
            size -= 1
        relay(client, server, size)
        status, fields = receive_head(server)
        closes = fields.pop("connection", "") == "close"
        if fault == "lost":
            raise ConnectionError
        whole = b""
        if fields.pop("transfer-encoding", None) and not is_head:
            whole = receive_chunks(server)
            fields["content-length"] = len(whole)
        size = 0 if is_head else int(fields.get("content-length", 0))
        if fault == "cut" and size == 0:
            raise ConnectionError
        send_head(client, status, fields)
        size = size // 2 if fault == "cut" else size
        if whole:
            client.sendall(whole[:size])
        else:
            relay(server, client, size)
        if fault == "cut":
            raise ConnectionError
        if closes:
            kept.pop().close()
