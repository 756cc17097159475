"""Stand-ins for the API server and the kubelet, and the DRA driver as a process that talks to them."""

import json
import os
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import yaml

from gpu_runtime.rpc import dra_pb2, registration_pb2
from gpu_runtime.rpc.client import dial
from tests.harness.waiting import wait_for
from tests.services.kubelet import Plugin

DRIVER, NODE = "gpu.nvidia.com", "node-a"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/"
MAIN = "from gpu_runtime.cli.dra_driver import main; main()"


class ApiServer(ThreadingHTTPServer):
    """Answers only what the driver's role allows."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.slices, self.claims, self.events = {}, {}, []
        self.node_events, self.node_requests = [], []
        self.node = {"metadata": {"name": NODE, "uid": "node-uid", "resourceVersion": "0"}}
        self.nodes_forbidden = self.events_forbidden = self.has_taints = False
        self.minor_version, self.has_counters = 34, True
        self.recorded, self.conditions, self.condition_patches = {}, {}, 0
        self.changed = threading.Condition()
        self.down = self.closing = False
        self.writes = self.lists = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        with self.changed:
            self.closing = True
            self.changed.notify_all()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)

    def announce(self, kind, document):
        with self.changed:
            document["metadata"]["resourceVersion"] = str(len(self.events) + 2)
            self.events.append({"type": kind, "object": document})
            self.changed.notify_all()

    def patch_node(self, **parts):
        """Merges `labels` and `annotations` into the Node, where None removes one."""
        with self.changed:
            metadata = self.node["metadata"] | {"resourceVersion": str(len(self.node_events) + 1)}
            for part, changes in parts.items():
                merged = metadata.get(part, {}) | changes
                metadata[part] = {key: value for key, value in merged.items() if value is not None}
            self.node = {"metadata": metadata, "status": {"conditions": list(self.conditions.values())}}
            self.node_events.append({"type": "MODIFIED", "object": self.node})
            self.changed.notify_all()
            return self.node

    def patch_condition(self, condition):
        self.condition_patches += 1
        self.conditions[condition["type"]] = condition
        if condition.get("$patch") == "delete":
            del self.conditions[condition["type"]]
        return self.patch_node()

    def events_of(self, reason):
        """The Kubernetes Events with that reason, the oldest first."""
        return [event for event in list(self.recorded.values()) if event["reason"] == reason]

    def labels(self):
        return self.node["metadata"].get("labels", {})

    def wipe(self, *, silently=False):
        with self.changed:
            gone, self.slices = self.slices, {}
            for document in () if silently else gone.values():
                self.announce("DELETED", document)

    def specs(self):
        return [each["spec"] for each in list(self.slices.values())]

    def devices(self):
        return {each["name"]: each for spec in self.specs() for each in spec.get("devices", ())}

    def uuids(self):
        return {each["attributes"]["uuid"]["string"] for each in self.devices().values()}

    def allocate(self, *devices, config=(), **fields):
        """Makes a claim, and gives the kubelet's reference to it."""
        uid = str(uuid.uuid4())
        results = [
            {"request": "gpu", "driver": DRIVER, "pool": NODE, "device": each} | fields for each in devices
        ]
        self.claims[uid[:8]] = {
            "metadata": {"uid": uid},
            "status": {"allocation": {"devices": {"results": results, "config": list(config)}}},
        }
        return dra_pb2.Claim(namespace="default", name=uid[:8], uid=uid)


def counters_are_valid(spec, minor_version):
    """As validateResourceSliceSpec has it, in pkg/apis/resource/validation of Kubernetes 1.34 and 1.35."""
    sets, devices = spec.get("sharedCounters", ()), spec.get("devices", ())
    used = {each["counterSet"] for device in devices for each in device.get("consumesCounters", ())}
    if minor_version == 34:
        return used <= {each["name"] for each in sets} and sum(len(each["counters"]) for each in sets) <= 32
    return not (sets and devices) and len(sets) <= 8 and len(devices) <= (64 if used else 128)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, code, document=None):
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document or {"code": code, "message": f"status {code}"}).encode())

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = parse_qs(url.query)
        if server.down:
            self.answer(503)
        elif url.path == f"/api/v1/nodes/{NODE}":
            self.answer(200, {"metadata": {"uid": "node-uid"}})
        elif url.path == "/api/v1/nodes":
            self.get_nodes(query)
        elif url.path.startswith(CLAIMS):
            claim = server.claims.get(url.path.removeprefix(CLAIMS))
            self.answer(200 if claim else 404, claim)
        elif url.path != SLICES or query["fieldSelector"] != [f"spec.nodeName={NODE},spec.driver={DRIVER}"]:
            self.answer(403)
        elif "watch" in query:
            self.watch(server.events, int(query["resourceVersion"][0]) - 1)
        else:
            with server.changed:
                server.lists += 1
                metadata = {"resourceVersion": str(len(server.events) + 1)}
                self.answer(200, {"metadata": metadata, "items": list(server.slices.values())})

    def get_nodes(self, query):
        server, node = self.server, self.server.node
        server.node_requests.append("watch" if "watch" in query else "list")
        if server.nodes_forbidden:
            self.answer(403)
        elif "watch" in query:
            self.watch(server.node_events, int(query["resourceVersion"][0]))
        else:
            items = [node] if query["fieldSelector"] == [f"metadata.name={NODE}"] else []
            metadata = {"resourceVersion": node["metadata"]["resourceVersion"]}
            self.answer(200, {"metadata": metadata, "items": items})

    def do_PATCH(self):
        patch = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "/events/" in self.path:
            event = self.server.recorded.get(urlsplit(self.path).path, {})
            event.update(patch if event else {})
            return self.answer(200 if event else 404, event)
        if urlsplit(self.path).path == f"/api/v1/nodes/{NODE}/status" and not self.server.nodes_forbidden:
            return self.answer(200, self.server.patch_condition(*patch["status"]["conditions"]))
        self.server.node_requests.append("patch")
        if self.server.nodes_forbidden or urlsplit(self.path).path != f"/api/v1/nodes/{NODE}":
            return self.answer(403)
        return self.answer(200, self.server.patch_node(**patch["metadata"]))

    def watch(self, events, sent):
        self.send_response(200)
        self.end_headers()
        with self.server.changed:
            while not self.server.closing:
                for event in events[sent:]:
                    self.wfile.write(json.dumps(event).encode() + b"\n")
                sent = len(events)
                self.server.changed.wait()

    def do_POST(self):
        document = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        metadata = document["metadata"]
        if document["kind"] == "Event":
            return self.create_event(f"{urlsplit(self.path).path}/{metadata['name']}", document)
        if len(document["spec"].get("devices", ())) > 128 or document["kind"] != "ResourceSlice":
            return self.answer(422)
        # As dropDisabledFields does, in Kubernetes' pkg/registry/resource/resourceslice/strategy.go.
        for device in () if self.server.has_taints else document["spec"].get("devices", ()):
            device.pop("taints", None)
        if not self.server.has_counters:
            document["spec"].pop("sharedCounters", None)
            for device in document["spec"].get("devices", ()):
                device.pop("consumesCounters", None)
        if not counters_are_valid(document["spec"], self.server.minor_version):
            return self.answer(422)
        if "dryRun" in parse_qs(urlsplit(self.path).query):
            return self.answer(201, document)
        with self.server.changed:
            if self.command == "PUT" and metadata["name"] not in self.server.slices:
                return self.answer(404)
            metadata.setdefault("name", metadata["generateName"] + uuid.uuid4().hex[:5])
            self.server.slices[metadata["name"]] = document
            self.server.writes += 1
            self.server.announce("ADDED" if self.command == "POST" else "MODIFIED", document)
        return self.answer(200, document)

    do_PUT = do_POST

    def create_event(self, path, document):
        if self.server.down or self.server.events_forbidden:
            return self.answer(503 if self.server.down else 403)
        if self.server.recorded.setdefault(path, document) is not document:
            return self.answer(409)
        return self.answer(201, document)

    def do_DELETE(self):
        document = self.server.slices.pop(self.path.rpartition("/")[2], None)
        if document:
            self.server.announce("DELETED", document)
        self.answer(200 if document else 404, document)


class Driver(Plugin):
    def __init__(self, site, flags, prelude):
        self.log = site.root / f"driver-{len(site.drivers)}.log"
        arguments = [
            *("--node-name", NODE, "--kubeconfig", site.root / "kubeconfig", "--kubelet-root-dir", site.root),
            *(
                "--plugin-dir",
                site.plugin_dir,
                "--listen",
                "127.0.0.1:0",
                "--health-poll-interval",
                "0.1",
                *flags,
            ),
        ]
        with self.log.open("w") as stream:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"{prelude}\n{MAIN}", *map(str, arguments)],
                env={**os.environ, "GPU_RUNTIME_CONFIG": str(site.root / "dra.yaml"), "no_proxy": "*"},
                stderr=stream,
            )


class Site:
    """A node's directories, its API server, and the kubelet's side of the calls."""

    def __init__(self, node, root):
        self.root, self.drivers, self.api = root, [], ApiServer()
        self.plugin_dir, self.cdi = root / "device-plugins", root / "cdi"
        self.state = root / "plugins" / DRIVER / "claims"
        self.registrar = root / "plugins_registry" / f"{DRIVER}-reg.sock"
        own = {"state-dir": str(root / "state"), "cdi-spec-dirs": [str(root / "etc"), str(self.cdi)]}
        (root / "dra.yaml").write_text(yaml.safe_dump(yaml.safe_load(node.config.read_text()) | own))
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.api.server_port}"}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
        }
        (root / "kubeconfig").write_text(json.dumps(kubeconfig))

    def configure(self, settings):
        """Changes keys of gpu-runtime's configuration, as the driver reads it."""
        path = self.root / "dra.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))

    def launch(self, *flags, prelude=""):
        self.drivers.append(Driver(self, flags, prelude))
        return self.drivers[-1]

    def start(self, *flags, prelude=""):
        self.registrar.unlink(missing_ok=True)
        driver = self.launch(*flags, prelude=prelude)
        wait_for(lambda: self.registrar.exists() or driver.process.poll())
        self.register()
        wait_for(lambda: bool(self.api.slices))
        return driver

    def close(self):
        for driver in self.drivers:
            driver.stop()
            print(driver.log.read_text())
        self.api.close()
        assert not any(each.said("Traceback") or each.said("internal error") for each in self.drivers)

    def register(self, error=""):
        with dial(str(self.registrar)) as channel:
            get_info = channel.unary_unary("/pluginregistration.Registration/GetInfo")
            self.info = registration_pb2.PluginInfo.FromString(get_info(b"", 30, wait_for_ready=True))
            status = registration_pb2.RegistrationStatus(plugin_registered=not error, error=error)
            notify = channel.unary_unary("/pluginregistration.Registration/NotifyRegistrationStatus")
            notify(status.SerializeToString(), 30)

    def call(self, method, claims):
        request = getattr(dra_pb2, f"{method}Request")(claims=claims)
        with dial(self.info.endpoint) as channel:
            call = channel.unary_unary(f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}")
            answer = call(request.SerializeToString(), 45)
        entries = getattr(dra_pb2, f"{method}Response").FromString(answer).claims
        assert set(entries) == {each.uid for each in claims}
        return [entries[each.uid] for each in claims]

    def prepare(self, *claims):
        return self.call("NodePrepareResources", claims)

    def refusal(self, claim):
        return self.prepare(claim)[0].error

    def unprepare(self, *claims):
        return [each.error for each in self.call("NodeUnprepareResources", claims)]

    def spec_path(self, claim):
        return self.cdi / f"k8s.{DRIVER}-claim_{claim.uid}.json"

    def spec(self, claim):
        return json.loads(self.spec_path(claim).read_text())

    def leftovers(self):
        return sorted(each.name for each in (*self.cdi.glob("*.json"), *self.state.glob("*")))
