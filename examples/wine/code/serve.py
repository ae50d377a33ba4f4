"""Serves the model. It listens only once that is loaded, which is when Tusk sends it requests."""

import json
import os
import pickle
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

model = pickle.loads(Path(os.environ["PFS"], "best/model.pickle").read_bytes())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        try:
            wine = [
                float(text) for text in parse_qs(urlsplit(self.path).query)["wine"][0].split(",")
            ]
            answer = {"variety": int(model.predict([wine])[0]), "model": os.getenv("best_COMMIT")}  # noqa: SIM112
        except (KeyError, ValueError):
            return self.send_error(400, "ask for /?wine= with 13 numbers, divided by commas")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


address = os.environ.get("PPS_WORKER_IP", "127.0.0.1"), int(os.environ["PORT"])
ThreadingHTTPServer(address, Handler).serve_forever()
