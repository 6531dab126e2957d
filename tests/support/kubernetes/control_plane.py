"""A real kube-apiserver with etcd, on loopback. It has no nodes, so no pod ever runs."""

import contextlib
import gzip
import json
import secrets
import subprocess

import pytest
import requests
import yaml

from tests.support.clusters import ROOT, wait_until
from tests.support.programs import need_programs, running
from tests.support.server import free_port

SCHEMAS = ROOT.parent / "shared" / "kuberay"


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._config = folder / "kubeconfig"

    def __enter__(self):
        need_programs("etcd", "kube-apiserver", "kubectl", "openssl")
        with contextlib.ExitStack() as stack:
            is_alive = self._start_api_server(stack, self._start_etcd(stack))
            wait_until(lambda: is_alive() and self._is_ready(), 180)
            self.push(stack.pop_all())
        return self

    def attempt(self, *words, objects=()):
        flags = [f"--kubeconfig={self._config}", f"--cache-dir={self._folder / 'cache'}"]
        text = yaml.dump_all(objects, Dumper=yaml.CSafeDumper)
        return subprocess.run(
            ["kubectl", *flags, *words], input=text, capture_output=True, text=True
        )

    def kubectl(self, *words, objects=()):
        done = self.attempt(*words, objects=objects)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def install_kuberay_crds(self):
        if not SCHEMAS.is_dir():
            pytest.skip("needs KubeRay's schemas in ../shared/kuberay")
        definitions = map(_definition, ("RayCluster", "RayJob", "RayService"))
        self.kubectl("create", "-f-", objects=definitions)
        self.kubectl("wait", "--for=condition=Established", "--timeout=180s", "crd", "--all")

    def controller(self, name):
        """A context manager that runs one built-in Kubernetes controller."""
        need_programs("kube-controller-manager")
        return running(
            self._folder / f"{name}.log",
            "kube-controller-manager",
            kubeconfig=self._config,
            controllers=name,
            secure_port=0,
            leader_elect="false",
            flex_volume_plugin_dir=self._folder,
        )

    def _is_ready(self):
        with contextlib.suppress(OSError):  # also while there is no certificate yet
            certificate = str(self._folder / "apiserver.crt")
            return requests.get(f"{self._url}/readyz", verify=certificate, timeout=10).ok

    def _start_etcd(self, stack):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd = running(
            self._folder / "etcd.log",
            "etcd",
            data_dir=self._folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        stack.enter_context(etcd)
        return clients

    def _start_api_server(self, stack, etcd):
        folder = self._folder
        port = free_port()
        token = secrets.token_hex(16)
        key = folder / "accounts.key"
        curve = ["-name", "prime256v1", "-genkey", "-noout"]
        subprocess.run(["openssl", "ecparam", *curve, "-out", key], check=True)
        (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
        self._url = f"https://127.0.0.1:{port}"
        cluster = {"server": self._url, "certificate-authority": "apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))
        server = running(
            folder / "kube-apiserver.log",
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # the other types refuse a loopback address
            secure_port=port,
            cert_dir=folder,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.98.0.0/24",
            service_account_issuer="test",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            disable_admission_plugins="ServiceAccount",  # no controller creates the default account
        )
        return stack.enter_context(server)


def _definition(kind):
    schema = json.loads(gzip.decompress((SCHEMAS / f"{kind.lower()}.v1.json.gz").read_bytes()))
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.ray.io"},
        "spec": {
            "group": "ray.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [version],
        },
    }
