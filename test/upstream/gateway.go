//go:build pins

package upstream

// Pins the module whose CRDs the ingress test installs.
import _ "sigs.k8s.io/gateway-api/pkg/consts"
