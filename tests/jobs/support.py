"""Files of rows, and a server that answers as a test tells it to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def reply(text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}


def query_of(body):
    return body["messages"][-1]["content"]


def shout(body):
    return reply(query_of(body).upper())


class Scripted(ThreadingHTTPServer):
    """`answer` goes from a request's body to a status and JSON, or to None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = shout
        self.bodies = []
        self.keys = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def queries(self):
        """Those of rows, without the greetings that try the server out."""
        return [query for query in map(query_of, self.bodies) if query != "Say one word."]

    def handle_error(self, request, client_address):
        """A client that has gone away is no news."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"id": "scripted"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        if answer := self.server.answer(body):
            self._send(*answer)

    def _send(self, status, value):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
