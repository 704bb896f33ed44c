package main

// Cyclonus's own worker starts a process for each probe, hundreds for each case. This one makes
// the same probes from one process. The cases and their expected results are still cyclonus's.

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"net"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/mattfenwick/cyclonus/pkg/worker"
	core "k8s.io/api/core/v1"
)

const (
	probeTimeout  = 600 * time.Millisecond
	lookupTimeout = 10 * time.Second
)

func runWorker() {
	jobs := flag.String("jobs", "", "the batch, as JSON")
	flag.Parse()
	var batch worker.Batch
	exitOn(json.Unmarshal([]byte(*jobs), &batch))

	lookups := map[string]func() ([]net.IP, error){}
	results := make([]worker.Result, len(batch.Requests))
	var running sync.WaitGroup
	for i, request := range batch.Requests {
		if lookups[request.Host] == nil {
			lookups[request.Host] = sync.OnceValues(func() ([]net.IP, error) { return lookup(request.Host) })
		}
		resolve := lookups[request.Host]
		running.Go(func() {
			addresses, err := resolve()
			if err == nil {
				err = reach(request, addresses[0])
			}
			results[i].Request = request
			if err != nil {
				results[i].Error = err.Error()
			}
		})
	}
	running.Wait()
	exitOn(json.NewEncoder(os.Stdout).Encode(results))
}

// lookup takes an address or a full name, and skips the search path.
func lookup(host string) ([]net.IP, error) {
	if address := net.ParseIP(host); address != nil {
		return []net.IP{address}, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	return net.DefaultResolver.LookupIP(ctx, "ip4", host+".")
}

func reach(request *worker.Request, address net.IP) error {
	target := net.JoinHostPort(address.String(), strconv.Itoa(request.Port))
	switch {
	case request.Protocol == core.ProtocolTCP:
		conn, err := net.DialTimeout("tcp", target, probeTimeout)
		if err == nil {
			conn.Close()
		}
		return err
	case request.Protocol == core.ProtocolUDP:
		return exchangeUDP(target)
	case !kernelHasSCTP():
		return probe(target, probeTimeout)
	}
	if result := worker.IssueRequest(request); !result.IsSuccess() {
		return errors.New(result.Error)
	}
	return nil
}

func exchangeUDP(target string) error {
	conn, err := net.Dial("udp", target)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(probeTimeout)); err != nil {
		return err
	}
	if _, err := conn.Write([]byte("hostname\n")); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, 1024))
	return err
}
