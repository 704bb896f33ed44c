"""etcd and the Kubernetes control plane, on the host `control`, and the certificates they use."""

from pathlib import Path

from . import plan, programs
from .api import Api
from .hosts import Argument, Hosts, write_json
from .manifests import Object
from .options import Options

HOST = "control"
SERVER = f"https://{plan.CONTROL[0]}:{plan.API_PORT}"
ETCD = "http://127.0.0.1:2379"
NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "365")

# The chart's policy weft-rollout knows the controller by its account, and reads the leader's Lease.
# The Lease is long, since a leader that fails to renew it exits.
AS_IN_A_CLUSTER = (
    "--use-service-account-credentials",
    "--leader-elect",
    "--leader-elect-lease-duration=2h",
    "--leader-elect-renew-deadline=1h",
)

# Without kubelets, the node controllers would evict every pod and the workload ones are idle.
CONTROLLERS_WITHOUT_KUBELETS = (
    "endpoints-controller",
    "endpointslice-controller",
    "endpointslice-mirroring-controller",
    "garbage-collector-controller",
    "namespace-controller",
    "root-ca-certificate-publisher-controller",
    "service-cidr-controller",
    "serviceaccount-controller",
)


class ControlPlane:
    def __init__(self, hosts: Hosts, options: Options, api: Api) -> None:
        self.hosts = hosts
        self.options = options
        self.api = api
        self.pki = hosts.directory / "pki"
        self.home = hosts.directory / HOST
        self.kubeconfig = self.pki / "admin.kubeconfig"
        self.kubelets = options.control == "kubelet"

    def _openssl(self, *argv: Argument) -> None:
        self.hosts.run(HOST, "env", "-C", self.pki, "openssl", *argv)

    def issue(self, name: str, subject: str, *names: str) -> Path:
        """Makes NAME.crt and NAME.key, good for a client and a server, and their kubeconfig."""
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        if names:
            extensions.append(f"subjectAltName={','.join(names)}")
        self._openssl(
            *("req", "-x509", *NEW_KEY, "-CA", "ca.crt", "-CAkey", "ca.key", "-subj", subject),
            *("-keyout", f"{name}.key", "-out", f"{name}.crt"),
            *(word for extension in extensions for word in ("-addext", extension)),
        )
        stem = self.pki / name
        user = {"client-certificate": f"{stem}.crt", "client-key": f"{stem}.key"}
        return self.write_kubeconfig(name, user)

    def write_kubeconfig(self, name: str, user: Object) -> Path:
        path = self.pki / f"{name}.kubeconfig"
        cluster = {"server": SERVER, "certificate-authority": self.pki / "ca.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
            "current-context": "lab",
        }
        write_json(path, config)
        return path

    def _make_certificates(self) -> None:
        self.pki.mkdir()
        subject = ("-subj", "/CN=weft-lab")
        self._openssl("req", "-x509", *NEW_KEY, *subject, "-keyout", "ca.key", "-out", "ca.crt")
        addresses = (*plan.CONTROL, plan.KUBERNETES_SERVICE)
        names = ("kubernetes", "kubernetes.default.svc", "api.lab.test")
        self.issue(
            "api",
            "/CN=kube-apiserver",
            *(f"IP:{address}" for address in addresses),
            *(f"DNS:{name}" for name in names),
        )
        self.issue("admin", "/O=system:masters/CN=admin")
        self.issue("tokens", "/CN=service-accounts")
        self.issue("kube-proxy", "/CN=system:kube-proxy")

    def start(self) -> None:
        self.hosts.start_daemon(
            *(HOST, "etcd", "etcd", "--data-dir", self.home / "etcd", "--unsafe-no-fsync"),
            *("--listen-client-urls", ETCD, "--advertise-client-urls", ETCD),
            *("--listen-peer-urls", "http://127.0.0.1:2380"),
            *("--heartbeat-interval", 10, "--election-timeout", 100),
            env={"ETCD_UNSUPPORTED_ARCH": "arm64"},
        )
        self._make_certificates()
        self.start_api_server(*self.options.api_server_flags)
        self._start_controllers()

    def start_api_server(self, *flags: str, timeout: float = 180) -> None:
        """Flags given once are kept for later starts."""
        kept = self.home / "kube-apiserver.flags"
        if flags or not kept.exists():
            kept.write_text("\n".join(flags))
        pki, address = self.pki, plan.CONTROL[0]
        ranges = ",".join(self.options.families(plan.SERVICE_RANGES))
        self.hosts.start_daemon(
            *(HOST, "kube-apiserver", programs.find("kube-apiserver"), "--etcd-servers", ETCD),
            *("--advertise-address", address, "--secure-port", plan.API_PORT),
            *("--cert-dir", self.home, "--client-ca-file", pki / "ca.crt"),
            *("--tls-cert-file", pki / "api.crt", "--tls-private-key-file", pki / "api.key"),
            *("--authorization-mode", "Node,RBAC", "--allow-privileged"),
            *("--service-cluster-ip-range", ranges, "--profiling=false"),
            *("--service-account-issuer", "https://kubernetes.default.svc"),
            *("--service-account-key-file", pki / "tokens.crt"),
            *("--service-account-signing-key-file", pki / "tokens.key"),
            *("--kubelet-preferred-address-types", "InternalIP"),
            *("--kubelet-client-certificate", pki / "admin.crt"),
            *("--kubelet-client-key", pki / "admin.key"),
            *("--kubelet-certificate-authority", pki / "ca.crt"),
            *([] if self.kubelets else ["--disable-admission-plugins=ServiceAccount"]),
            *kept.read_text().splitlines(),
        )
        self.hosts.wait_for_daemon(
            HOST, "kube-apiserver", lambda: self.api.answers("/readyz"), timeout
        )

    def stop_api_server(self) -> None:
        self.hosts.stop_daemon(HOST, "kube-apiserver")
        self.api.close()

    def stop(self) -> None:
        for unit in ("kube-scheduler", "kube-controller-manager", "kube-apiserver", "etcd"):
            self.hosts.stop_daemon(HOST, unit)

    def _start_controllers(self) -> None:
        common: list[Argument] = ["--kubeconfig", self.kubeconfig, "--leader-elect=false"]
        common += ["--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000"]
        controllers = "*" if self.kubelets else ",".join(CONTROLLERS_WITHOUT_KUBELETS)
        self.hosts.start_daemon(
            *(HOST, "kube-controller-manager", programs.find("kube-controller-manager")),
            *common,
            *("--controllers", controllers, "--root-ca-file", self.pki / "ca.crt"),
            *("--service-account-private-key-file", self.pki / "tokens.key"),
            *(AS_IN_A_CLUSTER if self.kubelets else ()),
            *("--flex-volume-plugin-dir", self.home / "volume-plugins"),
        )
        if self.kubelets:
            self.hosts.start_daemon(
                HOST, "kube-scheduler", programs.find("kube-scheduler"), *common
            )

    def wait_for_controllers(self) -> None:
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        self.hosts.wait_for_daemon(
            HOST, "kube-controller-manager", lambda: self.api.answers(account)
        )

    def client_environment(self) -> dict[str, str]:
        """Points kubectl and helm at this lab, and keeps their caches out of the user's home."""
        folders = ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME")
        env = {key: str(self.home / key.lower()) for key in folders}
        return {**env, "KUBECONFIG": str(self.kubeconfig)}
