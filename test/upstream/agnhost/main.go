// Command agnhost is the part of Kubernetes' test program that the suites call.
// Under the name "worker" it runs cyclonus's batches of probes.
package main

import (
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"k8s.io/kubernetes/test/images/agnhost/connect"
	"k8s.io/kubernetes/test/images/agnhost/dns"
	"k8s.io/kubernetes/test/images/agnhost/netexec"
	"k8s.io/kubernetes/test/images/agnhost/pause"
	"k8s.io/kubernetes/test/images/agnhost/porter"
	servehostname "k8s.io/kubernetes/test/images/agnhost/serve-hostname"
	testwebserver "k8s.io/kubernetes/test/images/agnhost/test-webserver"
)

func main() {
	if filepath.Base(os.Args[0]) == "worker" {
		runWorker()
		return
	}
	if !kernelHasSCTP() {
		useRawSCTP(connect.CmdConnect, porter.CmdPorter)
	}
	root := &cobra.Command{Use: "agnhost"}
	root.AddCommand(connect.CmdConnect, netexec.CmdNetexec, pause.CmdPause, porter.CmdPorter,
		servehostname.CmdServeHostname, testwebserver.CmdTestWebserver, dns.CmdDNSSuffix,
		dns.CmdDNSServerList)
	if root.Execute() != nil {
		os.Exit(1)
	}
}
