# shellcheck shell=bash
# Builds a dual-stack cluster in the guest: nodes and an outside host around a router, with the real
# agent, under the chart's capabilities and memory, and the real plugin. Source it.

declare -A node_pid v4 v6
settings=() # of every agent
v4=([node1]=10.224.1.4 [node2]=10.224.2.4 [outside]=10.224.3.4 [service]=10.96.0.20
	[balancer]=10.227.0.4)
v6=([node1]=fd00:224:1::4 [node2]=fd00:224:2::4 [outside]=fd00:224:3::4 [service]=fd00:96::20
	[balancer]=fd00:227::4)

# on HOST COMMAND...
on() {
	local host=$1
	shift
	if [ -z "${node_pid[$host]-}" ]; then
		nsenter --net="/tmp/netns/$host" "$@"
		return
	fi
	(
		echo 0 >"/sys/fs/cgroup/$host/${unit:-host}/cgroup.procs"
		exec nsenter --target "${node_pid[$host]}" --net --mount --cgroup "$@"
	)
}

eventually() {
	local deadline=$((SECONDS + 240 * ${SLOWNESS:-1}))
	until "$@"; do
		[ $SECONDS -lt $deadline ] || return 1
		sleep 0.3
	done
}

check() {
	local what=$1
	shift
	if eventually "$@" >/tmp/output 2>&1; then
		echo "ok: $what"
	else
		echo "FAILED: $what"
		tail -n 5 /tmp/output
		tail -n 60 /tmp/node?.log
		exit 1
	fi
}

add_netns() {
	touch "/tmp/netns/$1"
	unshare --net="/tmp/netns/$1" ip link set lo up
}

# add_nic HOST NIC PORT: PORT is the router's end, and the name of the NIC's addresses.
add_nic() {
	ip link add "$3" type veth peer name "$2" netns "/tmp/netns/$1"
	# XDP needs finished checksums, as on a wire.
	ethtool -K "$3" tx off gro on >/dev/null
	ip -batch - <<-END
		link set $3 up
		address add ${v4[$3]%4}1/24 dev $3
		address add ${v6[$3]%4}1/64 dev $3 nodad
	END
	on "$1" ip -batch - <<-END
		link set $2 up
		address add ${v4[$3]}/24 dev $2
		address add ${v6[$3]}/64 dev $2 nodad
	END
}

add_host() {
	add_netns "$1"
	add_nic "$1" eth0 "$1"
	on "$1" ip -batch - <<-END
		route add default via ${v4[$1]%4}1
		route add default via ${v6[$1]%4}1
	END
}

add_network() {
	local host
	mkdir -p /opt /tmp/netns /tmp/manifests
	echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding >/dev/null
	echo '{apiVersion: v1, kind: Namespace, metadata: {name: default}}' >/tmp/manifests/default.yaml
	for host in node1 node2 outside; do add_host $host; done
	ip route add "${v4[balancer]}" via "${v4[node1]}"
	ip route add "${v6[balancer]}" via "${v6[node1]}"
}

# start_agent NODE [OPTION...]
start_agent() {
	unit=agent on "$1" setpriv --bounding-set -all,+bpf,+net_admin,+net_raw,+perfmon weftd \
		--manifests /tmp/manifests --set nodeName="$1" "${settings[@]}" "${@:2}" \
		>>"/tmp/$1.log" 2>&1 &
}

kill_agent() {
	echo 1 >"/sys/fs/cgroup/$1/agent/cgroup.kill"
	eventually grep -qx 'populated 0' "/sys/fs/cgroup/$1/agent/cgroup.events"
}

add_node() {
	local node=$1 number=${1#node}
	cat >"/tmp/manifests/$node.yaml" <<-END
		{apiVersion: v1, kind: Node, metadata: {name: $node, labels: {name: $node}},
		 spec: {podCIDRs: [10.244.$number.0/24, "fd00:244:0:$number::/64"]},
		 status: {addresses: [{type: InternalIP, address: ${v4[$node]}},
		                      {type: InternalIP, address: "${v6[$node]}"}]}}
	END
	mkdir -p "/sys/fs/cgroup/$node"/{host,agent}
	(
		echo 0 >"/sys/fs/cgroup/$node/cgroup.procs"
		exec nsenter --net="/tmp/netns/$node" unshare --mount --cgroup sh -ec "
			for folder in /run /opt /etc; do mount -t tmpfs node \$folder; done
			umount /sys/fs/bpf /sys/fs/cgroup
			mount -t cgroup2 node /sys/fs/cgroup
			echo 0 >/sys/fs/cgroup/host/cgroup.procs
			mkdir -p /etc/cni/net.d
			echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
			weft prepare-node --ipv6 --no-cli
			touch /tmp/$node.up
			exec sleep 1d"
	) &
	node_pid[$node]=$!
	check "$node is prepared" test -e "/tmp/$node.up"
	echo +memory | tee /sys/fs/cgroup/{.,"$node"}/cgroup.subtree_control >/dev/null
	cat /agent-memory >"/sys/fs/cgroup/$node/agent/memory.max"
	start_agent "$node"
}

# write_pod NAME NODE [STATUS]
write_pod() {
	cat >"/tmp/draft" <<-END
		{apiVersion: v1, kind: Pod, metadata: {name: $1, uid: $1, labels: {app: $1}},
		 spec: {nodeName: $2, containers: [{name: main}]}, status: {${3-}}}
	END
	mv /tmp/draft "/tmp/manifests/$1.yaml"
}

# cni COMMAND POD NODE
cni() {
	on "$3" env CNI_COMMAND="$1" CNI_CONTAINERID="$2" CNI_NETNS="/tmp/netns/$2" CNI_IFNAME=eth0 \
		CNI_PATH=/opt/cni/bin CNI_ARGS="K8S_POD_NAMESPACE=default;K8S_POD_NAME=$2;K8S_POD_UID=$2" \
		/opt/cni/bin/weft-cni <<-END
			{"cniVersion": "1.0.0", "name": "weft", "type": "weft-cni",
			 "runtimeConfig": {"portMappings": [${ports-}]}}
		END
}

add_pod() {
	write_pod "$1" "$2"
	check "ADD $1 on $2" cni ADD "$1" "$2"
	v4[$1]=$(grep -oE '10\.[0-9.]+/' /tmp/output | head -n 1 | tr -d /)
	v6[$1]=$(grep -oE 'fd00:[0-9a-f:]+/' /tmp/output | head -n 1 | tr -d /)
	write_pod "$1" "$2" "phase: Running, podIPs: [{ip: ${v4[$1]}}, {ip: \"${v6[$1]}\"}]"
}
