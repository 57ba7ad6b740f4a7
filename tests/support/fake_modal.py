"""A stand-in for Modal's server. It answers the real client, and runs nothing."""

import asyncio
import hashlib
import http.server
import itertools
import pickle
import threading

import grpclib.const
import grpclib.server
from google.protobuf import message_factory
from modal_proto import api_pb2

from support.servers import free_port

_STATUS = api_pb2.GenericResult


class _Upload(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.blobs[self.path.strip("/")] = content
        self.send_response(200)
        self.send_header("ETag", hashlib.md5(content).hexdigest())
        self.end_headers()


class FakeModal:
    def __init__(self):
        self.requests = []
        self.blobs = {}
        """By id. The client uploads a call's arguments if they are over 8 KiB."""
        self.results = {}
        """By call id, or by that and an input's index. A call that is not here is still running."""
        self._numbers = itertools.count(1)
        self._port = free_port()
        url = f"http://127.0.0.1:{self._port}"
        self.env = {"MODAL_SERVER_URL": url, "MODAL_STREAMS_URL": url}
        self.env |= {"MODAL_TOKEN_ID": "ak-test", "MODAL_TOKEN_SECRET": "as-test"}
        self.env["MODAL_CONFIG_PATH"] = "/nonexistent/modal.toml"

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

        async def start():
            self._server = grpclib.server.Server([self])
            await self._server.start("127.0.0.1", self._port)

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        self._uploads = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Upload)
        self._uploads.blobs = self.blobs
        threading.Thread(target=self._uploads.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._server.close)
        self._uploads.shutdown()

    def seen(self, method):
        return [request for name, request in self.requests if name == method]

    def complete(self, call_id, value):
        self.results[call_id] = {
            "status": _STATUS.GENERIC_STATUS_SUCCESS,
            "data": pickle.dumps(value),
        }

    def fail(self, call_id, error):
        self.results[call_id] = {
            "status": _STATUS.GENERIC_STATUS_FAILURE,
            "data": pickle.dumps(error),
        }

    def __mapping__(self):
        methods = api_pb2.DESCRIPTOR.services_by_name["ModalClient"].methods
        return {f"/modal.client.ModalClient/{m.name}": self._handler(m) for m in methods}

    def _handler(self, method):
        asked, answered = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )

        async def handle(stream):
            request = await stream.recv_message()
            self.requests.append((method.name, request))
            await stream.send_message(answered(**self._answer(method.name, request)))

        kinds = grpclib.const.Cardinality
        kind = kinds.UNARY_STREAM if method.server_streaming else kinds.UNARY_UNARY
        return grpclib.const.Handler(handle, kind, asked, answered)

    def _answer(self, method, request):
        number = next(self._numbers)
        match method:
            case "AppCreate":
                return {"app_id": f"ap-{number}"}
            case "EnvironmentGetOrCreate":
                settings = {"image_builder_version": "2025.06"}
                return {"environment_id": "en-1", "metadata": {"settings": settings}}
            case "BlobCreate":
                url = f"http://127.0.0.1:{self._uploads.server_port}/bl-{number}"
                return {"blob_ids": [f"bl-{number}"], "upload_urls": {"items": [url]}}
            case "MountPutFile":
                return {"exists": True}
            case "ImageGetOrCreate":
                result = {"status": _STATUS.GENERIC_STATUS_SUCCESS}
                return {"image_id": f"im-{number}", "result": result}
            case "MountGetOrCreate" | "SecretGetOrCreate" | "VolumeGetOrCreate":
                kind = method.removesuffix("GetOrCreate").lower()
                return {f"{kind}_id": f"{'st' if kind == 'secret' else kind[:2]}-{number}"}
            case "FunctionPrecreate":
                return {"function_id": f"fu-{number}"}
            case "FunctionCreate":
                return {
                    "function_id": request.existing_function_id,
                    "handle_metadata": {"function_name": request.function.function_name},
                    "function_data": {"ranked_functions": [{"function": request.function}]},
                }
            case "FunctionMap":
                inputs = [{"input_id": "in-1"}]
                return {"function_call_id": f"fc-{number}", "pipelined_inputs": inputs}
            case "FunctionPutInputs":
                return {"inputs": [{"idx": one.idx, "input_id": "in-1"} for one in request.inputs]}
            case "FunctionCallFromId":
                return {
                    "function_call_id": request.function_call_id,
                    "metadata": {"app_id": "ap-1"},
                }
            case "FunctionCallCancel":
                self.results[request.function_call_id] = {
                    "status": _STATUS.GENERIC_STATUS_TERMINATED,
                    "exception": "Function call was cancelled by user.",
                }
            case "FunctionGetOutputs":
                call = request.function_call_id
                if result := self.results.get((call, request.start_idx), self.results.get(call)):
                    return {
                        "outputs": [{"result": result, "data_format": api_pb2.DATA_FORMAT_PICKLE}]
                    }
                return {"num_unfinished_inputs": 1}
            case "AppFetchLogs":
                return {
                    "batches": [{"items": [{"data": "pinfold: no luck\n", "file_descriptor": 2}]}]
                }
            case "AppGetLogs":
                return {"app_done": True}
        return {}
