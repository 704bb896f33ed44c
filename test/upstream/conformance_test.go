// Package upstream runs other projects' policy suites against the cluster in $KUBECONFIG.
package upstream

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	api "sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/network-policy-api/conformance/tests"
	"sigs.k8s.io/network-policy-api/conformance/utils/config"
	"sigs.k8s.io/network-policy-api/conformance/utils/suite"
)

func connect(t *testing.T) (*rest.Config, *kubernetes.Clientset) {
	t.Helper()
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
	require.NoError(t, err)
	cluster.QPS = -1
	clients, err := kubernetes.NewForConfig(cluster)
	require.NoError(t, err)
	return cluster, clients
}

func TestClusterNetworkPolicy(t *testing.T) {
	cluster, clients := connect(t)
	objects, err := client.New(cluster, client.Options{})
	require.NoError(t, err)
	require.NoError(t, api.Install(objects.Scheme()))

	conformance := suite.New(suite.Options{
		Client:                     objects,
		ClientSet:                  clients,
		KubeConfig:                 *cluster,
		CleanupBaseResources:       true,
		EnableAllSupportedFeatures: true,
		// Every denied probe waits this long, twice. The lab's round trips take microseconds.
		TimeoutConfig: config.TimeoutConfig{RequestTimeout: time.Second},
	})
	conformance.Setup(t)
	conformance.Run(t, tests.ConformanceTests)
}
