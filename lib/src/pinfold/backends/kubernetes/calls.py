"""The back end's calls on Kubernetes' own client, in that client's environment.

Nothing here imports pinfold.
"""

import contextlib
import json
import os
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

Json = dict[str, Any]
_TIMEOUT_SECONDS = 30
_POD_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class Calls:
    def __init__(self, resources: contextlib.ExitStack) -> None:
        self._resources = resources
        self._clients: dict[str | None, Any] = {}

    def locate(self, context: str | None) -> Json:
        """Return a context's name and namespace. In a pod with no kubeconfig, it has no name."""
        try:
            contexts, current = config.list_kube_config_contexts()
        except config.ConfigException:
            if context or not os.path.exists(_POD_NAMESPACE):
                raise
            with open(_POD_NAMESPACE) as file:
                return {"context": None, "namespace": file.read().strip(), "contexts": []}
        named = {each["name"]: each for each in contexts}
        chosen = named.get(context, current)
        namespace = chosen["context"].get("namespace") or "default"
        return {"context": chosen["name"], "namespace": namespace, "contexts": sorted(named)}

    def request(self, context: str | None, api: str, method: str, arguments: Json) -> Json:
        """Call a method of one of the client's APIs. Return the HTTP status, and the answer."""
        call = getattr(getattr(client, api)(self._client(context)), method)
        try:
            answer = call(**arguments, _preload_content=False, _request_timeout=_TIMEOUT_SECONDS)
        except client.ApiException as error:
            message = error.reason
            with contextlib.suppress(TypeError, ValueError, KeyError):
                message = json.loads(error.body)["message"]
            return {"status": error.status, "text": message}
        except HTTPError as error:
            host = self._client(context).configuration.host
            return {"status": 0, "text": f"Cannot reach {host}: {getattr(error, 'reason', error)}"}
        return {"status": answer.status, "text": answer.data.decode(errors="replace")}

    def _client(self, context: str | None) -> Any:
        if context not in self._clients:
            settings = client.Configuration()
            if name := self.locate(context)["context"]:
                config.load_kube_config(context=name, client_configuration=settings)
            else:
                config.load_incluster_config(client_configuration=settings)
            self._clients[context] = self._resources.enter_context(client.ApiClient(settings))
        return self._clients[context]
