# shellcheck shell=bash
# A workload, and the checks that hold for it in both address modes. Source it.
# shellcheck source=test/kernels/cluster.sh
. /cluster.sh

# write_service READY
write_service() {
	local family address
	cat >/tmp/draft <<-END
		{apiVersion: v1, kind: Service, metadata: {name: web},
		 spec: {type: LoadBalancer, ipFamilies: [IPv4, IPv6], sessionAffinity: ClientIP,
		        clusterIPs: [${v4[service]}, "${v6[service]}"],
		        ports: [{name: tcp, port: 80, nodePort: 30080},
		                {name: udp, port: 80, nodePort: 30080, protocol: UDP},
		                {name: sctp, port: 80, nodePort: 30080, protocol: SCTP}]},
		 status: {loadBalancer: {ingress: [{ip: ${v4[balancer]}}, {ip: "${v6[balancer]}"}]}}}
	END
	for family in 4 6; do
		address="v${family}[web]"
		cat >>/tmp/draft <<-END
			---
			{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv$family,
			 metadata: {name: web-$family, labels: {kubernetes.io/service-name: web}},
			 endpoints: [{addresses: ["${!address}"], nodeName: node2, conditions: {ready: $1}}],
			 ports: [{name: tcp, port: 8080}, {name: udp, port: 8080, protocol: UDP},
			         {name: sctp, port: 8080, protocol: SCTP}]}
		END
	done
	mv /tmp/draft /tmp/manifests/service.yaml
}

# Port 8080 answers a line with the server's name and the client's address. Port 8081 echoes, and
# port 8082 stores what it gets.
serve() {
	local listener reply="SYSTEM:read -r line; echo $1 \$SOCAT_PEERADDR"
	for listener in TCP@-LISTEN UDP@-RECVFROM SCTP@-LISTEN; do
		on "$1" socat -t 30 "${listener/@/4}:8080,fork" "$reply" 2>/dev/null &
		on "$1" socat -t 30 "${listener/@/6}:8080,fork,ipv6only=1" "$reply" 2>/dev/null &
	done
	on "$1" socat -t 30 TCP6-LISTEN:8081,fork EXEC:cat &
	on "$1" socat -u SCTP6-LISTEN:8082,fork CREATE:/tmp/delivered &
}

# Pods client and other on node1, and web on node2 behind a Service and a hostPort.
deploy() {
	local pod node host
	for pod in client other web; do add_netns $pod; done
	for node in node1 node2; do add_node $node; done
	for node in node1 node2; do check "the agent on $node is ready" on $node weft status; done
	add_pod client node1
	add_pod other node1
	ports='{"hostPort": 9090, "containerPort": 8080, "protocol": "tcp"}' add_pod web node2
	write_service true
	for host in client web node2 outside; do serve $host; done
}

# The address of a host in $family, as socat writes it.
address() {
	if [ "$family" = 4 ]; then echo "${v4[$1]}"; else echo "[${v6[$1]}]"; fi
}

# answers FROM PROTOCOL TO PORT SERVER SEEN_AS [SIZE]
answers() {
	local reply target
	# SCTP has no half-closed connections.
	target=$2:$(address "$3"):$4,connect-timeout=5,shut-none
	printf "%${7:-1}s\n" x >/tmp/request
	read -r reply < <(on "$1" socat -t 10 - "$target" </tmp/request) || return
	reply=$(sed -E 's/(\[|:)0{1,3}/\1/g; s/(:0)+:([^:]*)$/::\2/' <<<"$reply")
	echo "$reply"
	[ "$reply" = "$5 $(address "$6")" ]
}

# fails FROM PROTOCOL TO PORT MESSAGE
fails() {
	! on "$1" socat /dev/null "$2:$(address "$3"):$4,connect-timeout=3" 2>/tmp/error &&
		grep "$5" /tmp/error
}

echoes() {
	on "$1" socat -t 30 - "TCP:$(address "$2"):8081,connect-timeout=5" </usr/bin/weftd >/tmp/echo &&
		cmp /tmp/echo /usr/bin/weftd
}

# delivers FROM TO: large SCTP messages, which the kernel sends in batches of packets.
delivers() {
	rm -f /tmp/delivered
	on "$1" timeout 60 socat -u -b 32768 /usr/bin/weftd \
		"SCTP:$(address "$2"):8082,connect-timeout=5" &&
		timeout 60 sh -c 'until cmp -s /tmp/delivered /usr/bin/weftd; do sleep 0.3; done'
}

pings() {
	on "$1" ping -c 1 -W 5 -s "$3" "$(address "$2" | tr -d '[]')"
}

has_flow() {
	[ -n "$(on "$1" weft flows -o json --verdict "$2" --from-pod "$3")" ]
}

check_paths() {
	local protocol name=IPv$family
	check "$name: pod to pod on a node" answers other TCP client 8080 client other
	check "$name: bulk TCP across nodes" echoes client web
	check "$name: pod to the other node" answers client TCP node2 8080 node2 client
	check "$name: a fragmented ping" pings client web 4000
	check "$name: fragments to a ClusterIP" answers client UDP service 80 web client 4000
	check "$name: hairpin" answers web TCP service 80 web node2
	check "$name: hostPort" answers outside TCP node2 9090 web outside
	check "$name: load balancer" answers outside TCP balancer 80 web node1
	check "$name: node to ClusterIP" answers node1 TCP service 80 web node1
	check "$name: node to ClusterIP by UDP" answers node1 UDP service 80 web node1
	for protocol in TCP UDP SCTP; do
		name="IPv$family $protocol"
		check "$name: pod to pod across nodes" answers client $protocol web 8080 web client
		check "$name: masquerade" answers client $protocol outside 8080 outside node1
		check "$name: pod to ClusterIP" answers client $protocol service 80 web client
		check "$name: outside to NodePort" answers outside $protocol node1 30080 web node1
	done
}

# check_batches OFFLOADS: with them off, the sending node splits each batch itself.
check_batches() {
	on node1 ethtool -K eth0 tx "$1" >/dev/null
	for family in 4 6; do
		check "IPv$family: bulk SCTP across nodes, offloads $1" delivers client web
		check "IPv$family: bulk SCTP from a node, offloads $1" delivers node1 web
		check "IPv$family: bulk SCTP, masqueraded, offloads $1" delivers client outside
	done
}

# add_tun HOST NAME PEER: one end of a VPN, with the addresses of NAME.
add_tun() {
	on "$1" socat TUN,tun-name=tun0,iff-no-pi "UNIX-SENDTO:/tmp/$3.tun,bind=/tmp/$1.tun" &
	check "$1 has a TUN device" on "$1" ip -6 address replace "${v6[$2]}/64" dev tun0 nodad
	on "$1" ip address add "${v4[$2]}/24" dev tun0
}

check_vpn() {
	local host
	v4+=([near]=172.30.0.1 [far]=172.30.0.2)
	v6+=([near]=fd00:30::1 [far]=fd00:30::2)
	add_tun node1 near outside
	add_tun outside far node1
	for host in node1 outside; do on $host ip link set tun0 mtu 1400 up; done
	for family in 4 6; do
		check "IPv$family: NodePort on a TUN device" answers outside TCP near 30080 web node1
		check "IPv$family: fragments to it" answers outside UDP near 30080 web node1 4000
		check "IPv$family: masquerade on a TUN device" answers client TCP far 8080 outside near
	done
}

# check_policy WHEN MESSAGE
check_policy() {
	for family in 4 6; do
		check "IPv$family: policy denies, $1" fails other TCP service 80 "$2"
		check "IPv$family: policy allows, $1" answers client TCP service 80 web client
	done
}

# The client's packets pass both of its queues and then a gateway.
check_limits_and_egress_gateway() {
	sed -i 's|labels:|annotations: {kubernetes.io/ingress-bandwidth: 1G, kubernetes.io/egress-bandwidth: 1G}, &|' \
		/tmp/manifests/client.yaml
	cat >/tmp/manifests/egress.yaml <<-END
		{apiVersion: cilium.io/v2, kind: CiliumEgressGatewayPolicy, metadata: {name: client},
		 spec: {selectors: [{podSelector: {matchLabels: {app: client}}}],
		        destinationCIDRs: [${v4[outside]}/32, "${v6[outside]}/128"],
		        egressGateway: {nodeSelector: {matchLabels: {name: node2}}}}}
	END
	for family in 4 6; do
		check "IPv$family: an egress gateway" answers client TCP outside 8080 outside node2
		check "IPv$family: its fragments" answers client UDP outside 8080 outside node2 4000
		check "IPv$family: a limited pod's stream by it" echoes client outside
	done
	check "both token buckets carried the streams" on node1 sh -c \
		'tc -s qdisc | grep -A 1 "^qdisc tbf" | grep -cE "Sent [0-9]{6,} bytes" | grep -x 2'
	rm /tmp/manifests/egress.yaml
	sed -i 's|annotations: {[^}]*}, ||' /tmp/manifests/client.yaml
	check "the queue goes with the limits" on node1 sh -c '! ip link | grep ee:77:65:66:74:03'
}

check_policies() {
	cat >/tmp/manifests/policy.yaml <<-END
		{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: web},
		 spec: {podSelector: {matchLabels: {app: web}},
		        ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]}}
		---
		{apiVersion: policy.networking.k8s.io/v1alpha2, kind: ClusterNetworkPolicy,
		 metadata: {name: no-sctp},
		 spec: {tier: Admin, priority: 1, subject: {namespaces: {}},
		        egress: [{action: Deny, to: [{namespaces: {}}],
		                  protocols: [{sctp: {destinationPort: {number: 8080}}}]}]}}
	END
	check_policy "with the agent up" 'timed out'
	check "the Admin tier denies SCTP" fails client SCTP web 8080 'timed out'
	check "the flow is reported" has_flow node2 FORWARDED default/client
	check "the drop is reported" has_flow node2 DROPPED default/other
	kill_agent node2
	check_policy "with the agent killed" 'timed out'
	start_agent node2 --set policy.reject=true
	check_policy "by reset after a restart" refused
	rm /tmp/manifests/policy.yaml
}

check_xdp() {
	kill_agent node1
	start_agent node1 --set xdp=native
	check "XDP is attached" on node1 sh -c 'ip link show eth0 | grep prog/xdp'
	for family in 4 6; do
		check "IPv$family: load balancer by XDP" answers outside TCP balancer 80 web node1
	done
}
