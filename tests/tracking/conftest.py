"""A stand-in for the W&B server on loopback, and ways to read offline runs back."""

import gzip
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

API_KEY = "0123456789" * 4
PAGE = 50
LAST_PAGE = {"pageInfo": {"hasNextPage": False, "endCursor": None}}


class Conflict(Exception):
    pass


class StandIn(ThreadingHTTPServer):
    """Keeps what the real client sends. `failing_path` is answered with `failure`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failure = None
        self.failing_path = "/"
        self.received = []
        self.runs = {}
        self.deleted = set()
        self.reports = {}

    def handle_error(self, request, client_address):
        """Clients that are killed hang up mid-request."""

    def delete(self, *wandb_ids):
        """As on the real server, a deleted run's id cannot be used again."""
        for wandb_id in wandb_ids:
            self.deleted.add((self.runs.pop(wandb_id)["project"], wandb_id))

    def listed(self, variables):
        """A page of a project's runs. A project exists once a run has been put in it."""
        project = variables["project"]
        names = [name for name, run in list(self.runs.items()) if run["project"] == project]
        if not names and project not in dict(self.deleted):
            return None
        if filters := json.loads(variables["filters"]):
            names = [name for name in names if name in filters["name"]["$in"]]
        edges = [
            {
                "node": {"id": name, "name": name, "state": self.runs[name]["state"]},
                "cursor": str(n),
            }
            for n, name in enumerate(names, 1)
        ]
        start = int(variables.get("cursor") or 0)
        page = {"hasNextPage": start + PAGE < len(edges), "endCursor": str(start + PAGE)}
        return {"runCount": len(edges), "runs": {"edges": edges[start:][:PAGE], "pageInfo": page}}

    def graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        entity = variables.get("entity") or variables.get("entityName") or "lab"
        if operation == "UpsertBucket":
            name = variables.get("name") or variables["id"]
            if (variables.get("project"), name) in self.deleted:
                raise Conflict(f"run {name} was previously created and deleted; try a new run id")
            run = self.runs.setdefault(name, {"history": [], "finished": 0, "state": "running"})
            run.update({key: value for key, value in variables.items() if value})
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": entity}}
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "Runs":
            return {"project": self.listed(variables)}
        if operation == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/upload/{n}"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "upsertView":
            if variables.get("id") not in (None, *self.reports):
                return None
            view_id = variables.get("id") or f"view{len(self.reports)}"
            project = {"id": "p", "name": variables["projectName"], "entityName": entity}
            self.reports[view_id] = variables | {"id": view_id, "project": project}
            return {"upsertView": {"view": self.reports[view_id], "inserted": True}}
        if operation == "ProjectViews":
            edges = [
                {"node": view, "cursor": view["id"]}
                for view in self.reports.values()
                if view["projectName"] == variables["project"]
            ]
            return {"project": {"allViews": {"edges": edges} | LAST_PAGE}}
        if operation == "GetProjects":
            return {"models": {"edges": []} | LAST_PAGE}
        if operation == "CreateProject":
            return {"result": {"project": {"id": "p", "name": "p", "entityName": entity}}}
        viewer = {"id": "u", "entity": "lab", "username": "lab", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "model": None}

    def file_stream(self, run_id, body):
        run, files = self.runs[run_id], body.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            start, lines = history["offset"], history["content"]
            run["history"][start : start + len(lines)] = map(json.loads, lines)
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summary"] = json.loads(line)
        if body.get("complete"):
            run["finished"] += 1
            run["state"] = "failed" if body["exitcode"] else "finished"
        return {"exitcode": None, "limits": {}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.received.append(f"{self.path} {body.decode(errors='replace')}")
        if self.server.failure and self.server.failing_path in self.path:
            self.send_error(self.server.failure)
            return
        status, answer = 200, {}
        if self.path == "/graphql":
            request = json.loads(body)
            try:
                data = self.server.graphql(request["query"], request.get("variables") or {})
                answer = {"data": data} if data else {"errors": [{"message": "not found"}]}
            except Conflict as conflict:
                status, answer = 409, {"errors": [{"message": str(conflict)}]}
        elif self.path.endswith("/file_stream"):
            answer = self.server.file_stream(self.path.split("/")[-2], json.loads(body))
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(no_outside_settings, monkeypatch, tmp_path_factory):
    """Every test here has the stand-in as its only W&B, and none sees the developer's key."""
    stand_in = StandIn()
    threading.Thread(target=stand_in.serve_forever, args=[0.02], daemon=True).start()
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("NETRC", str(home / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(home))
    monkeypatch.setenv("WANDB_BASE_URL", stand_in.url)
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    yield stand_in
    stand_in.shutdown()
    stand_in.server_close()


@pytest.fixture
def read_back():
    """An offline run's config, history and summary, as `wandb leet inspect` reads them."""
    from wandb.util import get_core_path

    def read(run_folder):
        (log,) = run_folder.glob("*.wandb")
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        command += ["--run-file", log, run_folder.parent]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        run = {"history": [], "summary": {}, "types": []}
        for record in map(json.loads, output.splitlines()):
            run["types"].append(record["type"])
            if record["type"] == "run":
                run |= record["run"] | {"config": record["run"]["config"]["update"]}
            elif record["type"] == "history":
                run["history"].append(record["history"]["item"])
            elif record["type"] == "summary":
                run["summary"] |= record["summary"]["update"]
        return run

    return read
