// Package libcni drives the plugin through the library that container runtimes use. It runs on a
// lab node, whose address and outside host are in $NODE_ADDRESS and $OUTSIDE_NETNS.
package libcni

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/stretchr/testify/require"
)

type object = map[string]any

func run(t *testing.T, command ...string) string {
	t.Helper()
	output, err := exec.Command(command[0], command[1:]...).CombinedOutput()
	require.NoError(t, err, "%v: %s", command, output)
	return strings.TrimSpace(string(output))
}

func newRuntime(t *testing.T) *libcni.CNIConfig {
	return libcni.NewCNIConfigWithCacheDir([]string{"/opt/cni/bin", "/usr/lib/cni"}, t.TempDir(), nil)
}

// network is Weft, without its own handling of host ports, followed by other plugins.
func network(t *testing.T, version string, chained ...object) *libcni.NetworkConfigList {
	plugins := append([]object{{"type": "weft-cni"}}, chained...)
	text, err := json.Marshal(object{"cniVersion": version, "name": "weft", "plugins": plugins})
	require.NoError(t, err)
	list, err := libcni.ConfListFromBytes(text)
	require.NoError(t, err)
	return list
}

func sandbox(t *testing.T, name string) *libcni.RuntimeConf {
	run(t, "ip", "netns", "add", name)
	t.Cleanup(func() { run(t, "ip", "netns", "delete", name) })
	return &libcni.RuntimeConf{ContainerID: name, NetNS: "/run/netns/" + name, IfName: "eth0"}
}

func addresses(t *testing.T, pod *libcni.RuntimeConf) string {
	return run(t, "ip", "-n", pod.ContainerID, "-brief", "address", "show", "type", "veth")
}

func TestLibCNIAcceptsTheInstalledConflist(t *testing.T) {
	list, err := libcni.LoadNetworkConf("/etc/cni/net.d", "weft")
	require.NoError(t, err)
	capabilities, err := newRuntime(t).ValidateNetworkList(t.Context(), list)
	require.NoError(t, err)
	require.Contains(t, capabilities, "portMappings")
}

func TestLibCNIAddsAndDeletesInEveryVersion(t *testing.T) {
	for _, version := range []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		t.Run(version, func(t *testing.T) {
			runtime, list, pod := newRuntime(t), network(t, version), sandbox(t, "v"+version)
			added, err := runtime.AddNetworkList(t.Context(), list, pod)
			require.NoError(t, err)
			require.Equal(t, version, added.Version())
			result, err := current.NewResultFromResult(added)
			require.NoError(t, err)
			require.Len(t, result.IPs, 2)
			for _, ip := range result.IPs {
				require.Contains(t, addresses(t, pod), ip.Address.String())
				require.Equal(t, pod.NetNS, result.Interfaces[*ip.Interface].Sandbox)
			}
			if version >= "0.4.0" {
				require.NoError(t, runtime.CheckNetworkList(t.Context(), list, pod))
			}
			require.NoError(t, runtime.DelNetworkList(t.Context(), list, pod))
			require.NoError(t, runtime.DelNetworkList(t.Context(), list, pod))
			require.Empty(t, addresses(t, pod))
		})
	}
}

func TestLibCNICollectsWhatTheRuntimeForgot(t *testing.T) {
	list, kept, lost := network(t, "1.1.0"), sandbox(t, "kept"), sandbox(t, "lost")
	for _, pod := range []*libcni.RuntimeConf{kept, lost} {
		_, err := newRuntime(t).AddNetworkList(t.Context(), list, pod)
		require.NoError(t, err)
	}
	// With an empty cache the library sends no DEL of its own.
	runtime := newRuntime(t)
	require.NoError(t, runtime.GetStatusNetworkList(t.Context(), list))
	valid := []types.GCAttachment{{ContainerID: kept.ContainerID, IfName: kept.IfName}}
	require.NoError(t, runtime.GCNetworkList(t.Context(), list, &libcni.GCArgs{ValidAttachments: valid}))
	require.NotEmpty(t, addresses(t, kept))
	require.Empty(t, addresses(t, lost))
}

func TestLibCNIChainsPortmapAndTuning(t *testing.T) {
	list := network(t, "1.0.0",
		object{"type": "tuning", "sysctl": object{"net.core.somaxconn": "517"}},
		object{"type": "portmap", "capabilities": object{"portMappings": true}})
	runtime, pod := newRuntime(t), sandbox(t, "chained")
	pod.CapabilityArgs = object{
		"portMappings": []object{{"hostPort": 9090, "containerPort": 8080, "protocol": "tcp"}},
	}
	_, err := runtime.AddNetworkList(t.Context(), list, pod)
	require.NoError(t, err)
	enter := "--net=" + pod.NetNS
	require.Equal(t, "517", run(t, "nsenter", enter, "cat", "/proc/sys/net/core/somaxconn"))

	server := exec.CommandContext(t.Context(), "nsenter", enter, "weft", "probe", "serve", "--node=pod")
	require.NoError(t, server.Start())
	connect := []string{"nsenter", "--net=" + os.Getenv("OUTSIDE_NETNS"),
		"weft", "probe", "connect", "--port=9090", "--wait=30", os.Getenv("NODE_ADDRESS")}
	require.Contains(t, run(t, connect...), "answered from pod")

	require.NoError(t, runtime.DelNetworkList(t.Context(), list, pod))
	run(t, append(connect, "--denied")...)
}
