package main

// Many kernels, AKS's among them, have no SCTP sockets, and the suites mix SCTP probes into most
// of their tests. There, a probe is the first half of the handshake on raw sockets: an INIT that
// must be answered by an INIT ACK. Policy sees the same packets as it would from a real stack.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

const (
	chunkInit    = 1
	chunkInitAck = 2
	packetSize   = 32
	resendAfter  = 300 * time.Millisecond
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type handshake struct {
	source, destination uint16
	chunk               byte
	peerTag, ownTag     uint32
}

func (h handshake) encode() []byte {
	packet := make([]byte, packetSize)
	binary.BigEndian.PutUint16(packet[0:], h.source)
	binary.BigEndian.PutUint16(packet[2:], h.destination)
	binary.BigEndian.PutUint32(packet[4:], h.peerTag)
	packet[12] = h.chunk
	binary.BigEndian.PutUint16(packet[14:], packetSize-12)
	binary.BigEndian.PutUint32(packet[16:], h.ownTag)
	binary.BigEndian.PutUint32(packet[20:], 1<<16) // receive window
	binary.BigEndian.PutUint16(packet[24:], 1)     // outbound streams
	binary.BigEndian.PutUint16(packet[26:], 1)     // inbound streams
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, castagnoli))
	return packet
}

// decode accepts only what encode writes, so a damaged checksum loses the packet.
func decode(packet []byte) (handshake, bool) {
	if len(packet) != packetSize {
		return handshake{}, false
	}
	h := handshake{
		source:      binary.BigEndian.Uint16(packet[0:]),
		destination: binary.BigEndian.Uint16(packet[2:]),
		peerTag:     binary.BigEndian.Uint32(packet[4:]),
		chunk:       packet[12],
		ownTag:      binary.BigEndian.Uint32(packet[16:]),
	}
	return h, string(h.encode()) == string(packet)
}

func kernelHasSCTP() bool {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, syscall.IPPROTO_SCTP)
	if err == nil {
		syscall.Close(fd)
	}
	return err == nil
}

func useRawSCTP(connect, porter *cobra.Command) {
	connectOther := connect.Run
	connect.Run = func(command *cobra.Command, args []string) {
		if protocol, _ := command.Flags().GetString("protocol"); protocol != "sctp" {
			connectOther(command, args)
			return
		}
		timeout, _ := command.Flags().GetDuration("timeout")
		exitOn(probe(args[0], timeout))
	}
	serveOther := porter.Run
	porter.Run = func(command *cobra.Command, args []string) {
		for _, variable := range os.Environ() {
			name, _, _ := strings.Cut(variable, "=")
			if text, found := strings.CutPrefix(name, "SERVE_SCTP_PORT_"); found {
				port, err := strconv.ParseUint(text, 10, 16)
				exitOn(err)
				exitOn(serve(uint16(port)))
			}
		}
		serveOther(command, args)
	}
}

// exitOn reports in agnhost's words, which the suites match.
func exitOn(err error) {
	switch {
	case err == nil:
		return
	case errors.Is(err, os.ErrDeadlineExceeded):
		fmt.Fprintln(os.Stderr, "TIMEOUT")
	default:
		fmt.Fprintln(os.Stderr, "OTHER:", err)
	}
	os.Exit(1)
}

func serve(port uint16) error {
	conn, err := net.ListenIP("ip4:132", nil)
	if err != nil {
		return err
	}
	buffer := make([]byte, 1500)
	for {
		size, peer, err := conn.ReadFromIP(buffer)
		if err != nil {
			return err
		}
		if h, ok := decode(buffer[:size]); ok && h.chunk == chunkInit && h.destination == port {
			// A reply that cannot be sent shows as a timeout at the prober.
			_, _ = conn.WriteToIP(handshake{port, h.source, chunkInitAck, h.ownTag, 1}.encode(), peer)
		}
	}
}

func probe(target string, timeout time.Duration) error {
	peer, err := net.ResolveUDPAddr("udp4", target)
	if err != nil {
		return err
	}
	conn, err := net.ListenIP("ip4:132", nil)
	if err != nil {
		return err
	}
	defer conn.Close()

	request := handshake{uint16(40000 + rand.IntN(20000)), uint16(peer.Port), chunkInit, 0, rand.Uint32() | 1}
	for end := time.Now().Add(timeout); ; {
		if _, err := conn.WriteToIP(request.encode(), &net.IPAddr{IP: peer.IP}); err != nil {
			return err
		}
		err := awaitAck(conn, peer.IP, request)
		if !errors.Is(err, os.ErrDeadlineExceeded) || time.Now().After(end) {
			return err
		}
	}
}

func awaitAck(conn *net.IPConn, peer net.IP, request handshake) error {
	if err := conn.SetReadDeadline(time.Now().Add(resendAfter)); err != nil {
		return err
	}
	want := handshake{request.destination, request.source, chunkInitAck, request.ownTag, 1}
	buffer := make([]byte, 1500)
	for {
		size, from, err := conn.ReadFromIP(buffer)
		if err != nil {
			return err
		}
		if h, ok := decode(buffer[:size]); ok && h == want && from.IP.Equal(peer) {
			return nil
		}
	}
}
