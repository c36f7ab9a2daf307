"""A stand-in for wandb's server on the loopback interface. It keeps one run's history."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        if self.path.endswith("file_stream"):
            chunk = request.get("files", {}).get("wandb-history.jsonl", {"content": []})
            self.server.history += chunk["content"]
            answer = {"exitcode": None, "limits": {}}
        else:
            answer = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.history, self.run = f"http://127.0.0.1:{self.server_port}", [], None
        self.sweep_config, self.commands = "", []  # for a sweep's agent

    def answer(self, query, variables):
        project = {"id": "p", "name": "eapo", "entity": {"id": "e", "name": "lab"}}
        if "upsertBucket" in query:
            self.run = self.run or {"id": "r", "name": variables["name"], "project": project}
            return {"upsertBucket": {"bucket": self.run, "inserted": True}}
        if "historyLineCount" in query:
            state = {
                "historyLineCount": len(self.history),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps(self.history[-1:]),
                "eventsTail": "[]",
                "summaryMetrics": self.history[-1] if self.history else "{}",
                "config": "{}",
                "wandbConfig": '{"t": {}}',
            }
            return {"model": project | {"bucket": self.run and self.run | state}}
        if "upsertSweep" in query:
            return {"upsertSweep": {"sweep": {"name": "s1", "project": project}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "a1"}}}
        if "agentHeartbeat" in query:
            commands, self.commands = self.commands, []
            return {"agentHeartbeat": {"agent": {"id": "a1"}, "commands": json.dumps(commands)}}
        if "sweep(" in query:
            sweep = {"id": "s1", "name": "s1", "state": "RUNNING", "config": self.sweep_config}
            return {"project": {"sweep": sweep | {"runs": {"edges": []}}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "createArtifact(" in query:  # as if it already had these files
            sequence = {"latestArtifact": None}
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": sequence}
            return {"createArtifact": {"artifact": artifact}}
        viewer = {"id": "u", "entity": "lab", "username": "lab", "flags": "{}"}
        viewer |= {"teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "project": None}
