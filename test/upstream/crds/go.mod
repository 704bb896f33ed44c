// Pins the modules whose CRDs test/netns/package/test_cluster_api.py installs. Nothing is compiled,
// so `go mod tidy` would empty this file. After a change: go mod download MODULE.
module weft/test/upstream/crds

go 1.26.6

require (
	sigs.k8s.io/cluster-api v1.14.2
	sigs.k8s.io/cluster-api-addon-provider-helm v0.6.4
	sigs.k8s.io/cluster-api-provider-azure v1.26.0
)
