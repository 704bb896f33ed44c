package upstream

import (
	"fmt"
	"testing"

	"github.com/mattfenwick/cyclonus/pkg/connectivity"
	"github.com/mattfenwick/cyclonus/pkg/connectivity/probe"
	"github.com/mattfenwick/cyclonus/pkg/generator"
	"github.com/mattfenwick/cyclonus/pkg/kube"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
)

// NetworkPolicy leaves undefined whether a pod may reach itself through a Service.
const ignoreLoopback = true

// localImages runs cyclonus's pods from the image that the lab has built.
type localImages struct{ kube.Kubernetes }

func (l *localImages) CreatePod(pod *core.Pod) (*core.Pod, error) {
	for i := range pod.Spec.Containers {
		pod.Spec.Containers[i].Image = "lab.test/agnhost:1"
	}
	return l.Kubernetes.CreatePod(pod)
}

// TestCyclonus runs every generated case, also those that cyclonus's own command leaves out.
func TestCyclonus(t *testing.T) {
	logrus.SetLevel(logrus.WarnLevel)
	config, clients := connect(t)
	cluster := &localImages{kube.Kubernetes{ClientSet: clients, RestConfig: config}}
	namespaces := []string{"x", "y", "z"}
	protocols := []core.Protocol{core.ProtocolTCP, core.ProtocolUDP, core.ProtocolSCTP}

	resources, err := probe.NewDefaultResources(cluster, namespaces, []string{"a", "b", "c"},
		[]int{80, 81}, protocols, nil, 300, true, "")
	require.NoError(t, err)
	interpreter := connectivity.NewInterpreter(cluster, resources, &connectivity.InterpreterConfig{
		ResetClusterBeforeTestCase:       true,
		VerifyClusterStateBeforeTestCase: true,
		KubeProbeRetries:                 1,
		PerturbationWaitSeconds:          1,
		BatchJobs:                        true,
		IgnoreLoopback:                   ignoreLoopback,
	})
	pod, err := resources.GetPod("z", "c")
	require.NoError(t, err)

	cases := generator.NewTestCaseGenerator(true, pod.IP, namespaces, nil, nil).GenerateTestCases()
	for i, testCase := range cases {
		t.Run(fmt.Sprintf("%03d", i+1), func(t *testing.T) {
			result := interpreter.ExecuteTestCase(testCase)
			require.NoError(t, result.Err)
			if !result.Passed(ignoreLoopback) {
				(&connectivity.Printer{IgnoreLoopback: ignoreLoopback}).PrintTestCaseResult(result)
				t.Errorf("traffic differs from the simulation: %s", testCase.Description)
			}
		})
	}
}
