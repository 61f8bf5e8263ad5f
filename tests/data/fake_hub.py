"""A Hugging Face hub on loopback, which serves data sets and can be told to fail."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from data.data_download import TINYSTORIES, TINYSTORIES_REVISION

FILE_URL = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
API_URL = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(tree|revision|paths-info)/([^/]+)/?(.*))?")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.repositories = {}  # {name: {path: content}}
        self.requested_paths = []
        self.sent_bytes = 0
        # (method, part of a path, HTTP status or "disconnect"). Each is used once, in order.
        self.faults = []

    def handle_error(self, *_):
        """A client may close its connection once it has read enough."""


class RequestHandler(BaseHTTPRequestHandler):
    """Every repository is at one commit. TinyStories is served only if that commit is named."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requested_paths.append(path)
        self.fault = self.pop_fault(path)
        if isinstance(self.fault, int):
            return self.respond(self.fault, b"", {"Retry-After": "0"})

        file_match, api_match = FILE_URL.fullmatch(path), API_URL.fullmatch(path)
        if file_match:
            repository, revision, name = file_match.groups()
            endpoint = "resolve"
        elif api_match:
            repository, endpoint, revision, name = api_match.groups()
        else:
            return self.respond(404, b"")
        files = self.server.repositories.get(repository)
        if files is None:
            return self.respond(404, b"", {"X-Error-Code": "RepoNotFound"})
        if repository == TINYSTORIES and revision != TINYSTORIES_REVISION:
            return self.respond(404, b"", {"X-Error-Code": "RevisionNotFound"})

        entries = list_entries(files)
        if endpoint == "resolve" and name in files:
            return self.send_file(files[name])
        if endpoint == "tree" and (name == "" or name in entries.keys() - files.keys()):
            return self.send_tree(entries, name)
        if endpoint == "paths-info":
            paths = parse_qs(form)["paths"]
            return self.send_json([entries[path] for path in paths if path in entries])
        if endpoint in ("revision", None):
            return self.send_json({"id": repository, "sha": TINYSTORIES_REVISION})
        return self.respond(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def pop_fault(self, path):
        for index, (method, path_part, fault) in enumerate(self.server.faults):
            if method == self.command and path_part in path:
                del self.server.faults[index]
                return fault
        return None

    def send_tree(self, entries, directory):
        if "recursive=true" in self.path.lower():
            paths = [path for path in entries if not directory or path.startswith(f"{directory}/")]
        else:
            paths = [path for path in entries if path.rpartition("/")[0] == directory]
        self.send_json([entries[path] for path in paths])

    def send_file(self, content):
        headers = {"ETag": hashlib.sha256(content).hexdigest()}
        if byte_range := self.headers.get("Range"):
            first, last = byte_range.removeprefix("bytes=").split("-")
            self.respond(206, content[int(first) : int(last or len(content)) + 1], headers)
        else:
            self.respond(200, content, headers)

    def send_json(self, value):
        self.respond(200, json.dumps(value).encode())

    def respond(self, status, body, headers=None):
        self.send_response(status)
        common = {"Content-Length": str(len(body)), "X-Repo-Commit": TINYSTORIES_REVISION}
        for name, value in (common | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault == "disconnect":
            body = body[: len(body) // 2]
        if self.command != "HEAD":
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def list_entries(files):
    entries = {}
    for path, content in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(content), "oid": "0"}
        if directory := path.rpartition("/")[0]:
            entries[directory] = {"type": "directory", "path": directory, "oid": "0"}
    return entries
