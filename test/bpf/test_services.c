/* Service translation under tc and XDP, and the choice of backends. */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>

#include "test/bpf/script.h"

#define PLAIN ((struct frontend_value){})
#define FLAGS(bits) ((struct frontend_value){ .flags = (bits) })

static void serve(const char *backends, uint32_t flags)
{
	static const uint8_t protos[] = { IPPROTO_TCP, IPPROTO_UDP };

	for (size_t i = 0; i < ARRAY_SIZE(protos); i++) {
		rig_service("svc", 80, protos[i], backends, FLAGS(FRONTEND_CLUSTER_IP | flags));
		rig_service("svc2", 80, protos[i], backends, FLAGS(FRONTEND_CLUSTER_IP | flags));
		rig_service("any", 30080, protos[i], backends, FLAGS(flags));
		rig_service("lb", 80, protos[i], backends, FLAGS(flags));
	}
	rig_service("svc", 0, 0, "", FLAGS(FRONTEND_CLUSTER_IP));
}

#define SERVED_BY(name, backends, flags) \
	static void name(void)           \
	{                                \
		serve(backends, flags);  \
	}

SERVED_BY(by_a, "a:8080", 0)
SERVED_BY(by_b, "b:8080", 0)
SERVED_BY(by_b_locally, "b:8080", FRONTEND_KEEP_SOURCE)
SERVED_BY(by_c, "c:8080", 0)
SERVED_BY(by_d, "d:8080", 0)
SERVED_BY(by_n1, "n1:8080", 0)
SERVED_BY(by_n2, "n2:8080", 0)
SERVED_BY(by_y, "y:8080", 0)
SERVED_BY(by_nobody, "", 0)
SERVED_BY(by_nobody_silently, "", FRONTEND_DROP_OUTSIDE)

static void host_binds_cluster_ip(void)
{
	rig_route("svc", ROUTE_LOCAL, NULL);
}

static void a_opts_out(void)
{
	rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, ENDPOINT_NO_SERVICES);
}

static void host_port_to_b(void)
{
	rig_service("any", 8000, IPPROTO_TCP, "b:80",
		    FLAGS(FRONTEND_HOST_PORT | FRONTEND_KEEP_SOURCE));
}

static void sctp_to_c(void)
{
	rig_service("svc", 9, IPPROTO_SCTP, "c:9", PLAIN);
}

static void sctp_to_d(void)
{
	rig_service("svc", 9, IPPROTO_SCTP, "d:9", PLAIN);
}

static void sctp_to_another_port(void)
{
	rig_service("svc", 9, IPPROTO_SCTP, "b:8080", PLAIN);
	rig_service("lb", 9, IPPROTO_SCTP, "c:8080", PLAIN);
}

static void generation_moves(void)
{
	datapath_advance(rig);
}

/* clang-format off */
static const struct script scripts[] = {
	SCRIPT("a ClusterIP leads to a remote pod",
	       THEN(by_c),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_N2, "tcp a:40000 > c:8080 S"),
	       SEND_AS(FROM_N2, "tcp c:8080 > a:40000 SA", TO_A, "tcp svc:80 > a:40000 SA"),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 A size=701", TO_N2, "tcp a:40000 > c:8080 A size=701"),
	       SEND_AS(FROM_A, "udp a:40000 > svc:80", TO_N2, "udp a:40000 > c:8080"),
	       SEND_AS(FROM_N2, "udp c:8080 > a:40000", TO_A, "udp svc:80 > a:40000")),
	SCRIPT("a pod that reaches itself sees the node",
	       THEN(by_a),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_A, "tcp n1:40000 > a:8080 S"),
	       SEND_AS(FROM_A, "tcp a:8080 > n1:40000 SA", TO_A, "tcp svc:80 > a:40000 SA")),
	SCRIPT("a backend may be the host, another node or an outside address",
	       THEN(by_n1),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", PASSED, "tcp a:40000 > n1:8080 S"),
	       SEND_AS(HOST_TO_A, "tcp n1:8080 > a:40000 SA", TO_A, "tcp svc:80 > a:40000 SA"),
	       THEN(by_n2),
	       SEND_AS(FROM_A, "tcp a:40001 > svc:80 S", TO_N2, "tcp a:40001 > n2:8080 S"),
	       THEN(by_y),
	       SEND_AS(FROM_A, "tcp a:40002 > svc:80 S", TO_WIRE, "tcp n1:40002 > y:8080 S"),
	       SEND_AS(FROM_WIRE, "tcp y:8080 > n1:40002 SA", TO_A, "tcp svc:80 > a:40002 SA")),
	SCRIPT("one port to one backend through two Services makes two flows",
	       THEN(by_b),
	       SEND_AS(FROM_A, "udp a:40000 > svc:80", TO_B, "udp a:40000 > b:8080"),
	       SEND_AS(FROM_A, "udp a:40000 > svc2:80", TO_B, "udp a:? > b:8080"),
	       SEND_AS(FROM_B, "udp b:8080 > a:$", TO_A, "udp svc2:80 > a:40000"),
	       SEND_AS(FROM_B, "udp b:8080 > a:40000", TO_A, "udp svc:80 > a:40000")),
	SCRIPT("an outside client is hidden unless the Service keeps its source",
	       THEN(by_b),
	       SEND_AS(FROM_WIRE, "tcp x:40000 > n1:30080 S", TO_B, "tcp n1:40000 > b:8080 S"),
	       SEND_AS(FROM_B, "tcp b:8080 > n1:40000 SA", TO_WIRE, "tcp n1:30080 > x:40000 SA"),
	       THEN(by_b_locally),
	       SEND_AS(FROM_WIRE, "tcp x:40001 > lb:80 S", TO_B, "tcp x:40001 > b:8080 S"),
	       SEND_AS(FROM_B, "tcp b:8080 > x:40001 SA", TO_WIRE, "tcp lb:80 > x:40001 SA")),
	SCRIPT("an outside client reaches the host's network and other nodes",
	       THEN(by_n1),
	       SEND_AS(FROM_WIRE, "tcp x:40000 > lb:80 S", PASSED, "tcp x:40000 > n1:8080 S"),
	       SEND_AS(HOST_TO_WIRE, "tcp n1:8080 > x:40000 SA", PASSED, "tcp lb:80 > x:40000 SA"),
	       THEN(by_n2),
	       SEND_AS(FROM_WIRE, "tcp x:40001 > lb:80 S", TO_WIRE, "tcp n1:40001 > n2:8080 S"),
	       SEND_AS(FROM_WIRE, "tcp n2:8080 > n1:40001 SA", TO_WIRE, "tcp lb:80 > x:40001 SA")),
	SCRIPT("a NodePort is served on nodes' addresses only, and a hostPort on this node's",
	       THEN(by_b), THEN(host_port_to_b),
	       SEND_AS(FROM_A, "tcp a:40000 > n2:30080 S", TO_B, "tcp a:40000 > b:8080 S"),
	       SEND_AS(FROM_A, "tcp a:40001 > x:30080 S", TO_WIRE, "tcp n1:40001 > x:30080 S"),
	       SEND(HOST_TO_WIRE, "tcp n1:40002 > n2:30080 S", UNTOUCHED),
	       SEND_AS(FROM_WIRE, "tcp x:40000 > n1:8000 S", TO_B, "tcp x:40000 > b:80 S"),
	       SEND(FROM_A, "tcp a:40003 > n2:8000 S", TO_N2)),
	SCRIPT("the uplink translates what the socket hooks missed",
	       THEN(by_c),
	       SEND_AS(HOST_TO_WIRE, "tcp n1:40000 > svc:80 S", TO_DEVICE, "tcp n1:40000 > c:8080 S"),
	       THEN(by_a),
	       SEND_AS(HOST_TO_WIRE, "tcp n1:40001 > svc:80 S", TO_A, "tcp n1:40001 > a:8080 S"),
	       SEND_AS(FROM_A, "tcp a:8080 > n1:40001 SA", TO_HOST, "tcp svc:80 > n1:40001 SA"),
	       THEN(by_n1),
	       SEND_AS(HOST_TO_WIRE, "tcp n1:40002 > svc:80 S", TO_LOOPBACK, "tcp n1:40002 > n1:8080 S"),
	       SEND_AS(HOST_TO_WIRE, "tcp n1:8080 > n1:40002 SA", TO_HOST, "tcp svc:80 > n1:40002 SA")),
	SCRIPT("no backend is a refusal, for every client",
	       THEN(by_nobody),
	       ANSWER(FROM_A, "udp a:5 > svc:80 size=301", SERVICE_BACKEND_NOT_FOUND, "refused svc > a : udp a:5 > svc:80 size=301"),
	       ANSWER(FROM_A, "udp a:5 > svc:81 size=77", SERVICE_BACKEND_NOT_FOUND, "refused svc > a : udp a:5 > svc:81 size=77"),
	       ANSWER(FROM_WIRE, "tcp x:5 > lb:80 S", SERVICE_BACKEND_NOT_FOUND, "tcp lb:80 > x:5 RA seq=0 ack=1001"),
	       ANSWER(HOST_TO_WIRE, "tcp n1:5 > svc:80 S", SERVICE_BACKEND_NOT_FOUND, "tcp svc:80 > n1:5 RA seq=0 ack=1001"),
	       THEN(by_nobody_silently),
	       DROP(FROM_WIRE, "tcp x:5 > lb:80 S", SERVICE_BACKEND_NOT_FOUND)),
	SCRIPT("mid-stream TCP from outside goes to the stack, where kube-proxy may know it",
	       THEN(by_b),
	       SEND(FROM_WIRE, "tcp x:40000 > n1:30080 A", UNTOUCHED)),
	SCRIPT("an open TCP connection outlives its backend's removal, and a new one does not",
	       THEN(by_c),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_N2, "tcp a:40000 > c:8080 S"),
	       SEND_AS(FROM_N2, "tcp c:8080 > a:40000 SA", TO_A, "tcp svc:80 > a:40000 SA"),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 A", TO_N2, "tcp a:40000 > c:8080 A"),
	       THEN(by_d),
	       SEND_AS(FROM_N2, "tcp c:8080 > a:40000 A", TO_A, "tcp svc:80 > a:40000 A"),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 A", TO_N2, "tcp a:40000 > c:8080 A"),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_N2, "tcp a:40000 > d:8080 S")),
	SCRIPT("a repeated SYN follows a change of backend",
	       THEN(by_c),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_N2, "tcp a:40000 > c:8080 S"),
	       THEN(by_d),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_N2, "tcp a:40000 > d:8080 S")),
	SCRIPT("UDP follows a change of backend, and the last reply still arrives",
	       SEND_AS(FROM_A, "udp a:40000 > svc:80", TO_WIRE, "udp n1:40000 > svc:80"),
	       THEN(by_c),
	       SEND_AS(FROM_A, "udp a:40000 > svc:80", TO_N2, "udp a:40000 > c:8080"),
	       THEN(by_d),
	       SEND_AS(FROM_N2, "udp c:8080 > a:40000", TO_A, "udp svc:80 > a:40000"),
	       SEND_AS(FROM_A, "udp a:40000 > svc:80", TO_N2, "udp a:40000 > d:8080")),
	SCRIPT("a ClusterIP that the host binds is delivered there",
	       THEN(by_c), THEN(host_binds_cluster_ip),
	       SEND(FROM_A, "udp a:40000 > svc:80", UNTOUCHED),
	       SEND(FROM_A, "udp a:40000 > svc:81", UNTOUCHED)),
	SCRIPT("a pod can opt out of translation",
	       THEN(by_c), THEN(a_opts_out),
	       SEND_AS(FROM_A, "tcp a:40000 > svc:80 S", TO_WIRE, "tcp n1:40000 > svc:80 S")),
	SCRIPT("SCTP changes address",
	       THEN(sctp_to_c),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9", TO_N2, "sctp a:5 > c:9")),
	SCRIPT("SCTP changes port, with a right CRC at any size",
	       THEN(sctp_to_another_port),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9", TO_B, "sctp a:5 > b:8080"),
	       SEND_AS(FROM_B, "sctp b:8080 > a:5 tag=7 size=1063", TO_A, "sctp svc:9 > a:5 tag=7 size=1063"),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9 tag=8 size=2900", TO_B, "sctp a:5 > b:8080 tag=8 size=2900"),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9 tag=8 size=100 options", TO_B, "sctp a:5 > b:8080 tag=8 size=100 options"),
	       SEND_AS(FROM_WIRE, "sctp x:5000 > lb:9 size=333", TO_N2, "sctp n1:5000 > c:8080 size=333 world"),
	       SEND_AS(HOST_TO_WIRE, "sctp n1:6 > svc:9", TO_B, "sctp n1:6 > b:8080"),
	       SEND_AS(FROM_B, "sctp b:8080 > n1:6 tag=7", TO_HOST, "sctp svc:9 > n1:6 tag=7")),
	SCRIPT("an SCTP checksum that is left to the device stays zero",
	       THEN(sctp_to_another_port),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9 size=200 nosum", TO_B, "sctp a:5 > b:8080 size=200 nosum")),
	SCRIPT("two pods' SCTP from one port is masqueraded to two",
	       SEND_AS(FROM_A, "sctp a:5000 > x:9", TO_WIRE, "sctp n1:5000 > x:9"),
	       SEND_AS(FROM_B, "sctp b:5000 > x:9", TO_WIRE, "sctp n1:? > x:9"),
	       SEND_AS(FROM_WIRE, "sctp x:9 > n1:$ tag=7", TO_B, "sctp x:9 > b:5000 tag=7")),
	SCRIPT("an SCTP association outlives its backend's removal, and a new one on its ports does not",
	       THEN(sctp_to_c),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9", TO_N2, "sctp a:5 > c:9"),
	       SEND(FROM_DEVICE, "sctp c:9 > a:5 tag=7", DROPPED),
	       THEN(sctp_to_d),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9 tag=8", TO_N2, "sctp a:5 > c:9 tag=8"),
	       SEND_AS(FROM_A, "sctp a:5 > svc:9", TO_N2, "sctp a:5 > d:9")),
	SCRIPT("the answer to a host's datagram is no call to the NodePort that it was sent from",
	       THEN(by_b),
	       SEND(HOST_TO_WIRE, "udp n1:30080 > y:123", UNTOUCHED),
	       SEND(FROM_WIRE, "udp y:123 > n1:30080", UNTOUCHED),
	       SEND_AS(FROM_WIRE, "udp x:40000 > n1:30080", TO_B, "udp n1:40000 > b:8080")),
	SCRIPT("ICMP errors and fragments pass through a Service",
	       THEN(by_b),
	       SEND_AS(FROM_WIRE, "udp x:40000 > lb:80 first", TO_B, "udp n1:40000 > b:8080 first"),
	       SEND_AS(FROM_WIRE, "udp x:40000 > lb:80 later", TO_B, "udp n1:40000 > b:8080 later"),
	       SEND_AS(FROM_WIRE, "toobig router > lb mtu=1280 : udp lb:80 > x:40000", TO_B,
		       "toobig n1 > b mtu=1280 : udp b:8080 > n1:40000"),
	       SEND_AS(FROM_B, "refused b > n1 : udp n1:40000 > b:8080", TO_WIRE,
		       "refused lb > x : udp x:40000 > lb:80")),
	SCRIPT("the tunnel marks an outside client as the world, but not a node",
	       THEN(by_c),
	       SEND_AS(FROM_WIRE, "udp x:40000 > lb:80 first", TO_N2, "udp n1:40000 > c:8080 first world"),
	       SEND_AS(FROM_WIRE, "udp x:40000 > lb:80 later", TO_N2, "udp n1:40000 > c:8080 later world"),
	       SEND_AS(FROM_WIRE, "udp n3:40001 > lb:80", TO_N2, "udp n1:40001 > c:8080")),
	SCRIPT("an outside client learns the tunnel's MTU",
	       THEN(by_c),
	       ANSWER(FROM_WIRE, "udp x:5000 > lb:80 size=1500", PACKET_TOO_BIG,
		      "toobig lb > x mtu=1450 : udp x:5000 > lb:80 size=1500")),
	SCRIPT("XDP forwards a known flow into the tunnel and out of it",
	       THEN(by_c),
	       SEND(XDP_FROM_WIRE, "udp x:40000 > lb:80", UNTOUCHED),
	       SEND_AS(FROM_WIRE, "udp x:40000 > lb:80", TO_N2, "udp n1:40000 > c:8080 world"),
	       SEND_AS(XDP_FROM_WIRE, "udp x:40000 > lb:80 size=99", TO_N2, "udp n1:40000 > c:8080 size=99 world"),
	       SEND(FROM_DEVICE, "udp c:8080 > n1:40000", DROPPED),
	       SEND_AS(XDP_FROM_N2, "udp c:8080 > n1:40000", TO_WIRE, "udp lb:80 > x:40000"),
	       SEND(XDP_FROM_N3, "udp c:8080 > n1:40000", UNTOUCHED),
	       SEND(XDP_FROM_WIRE, "udp x:40000 > lb:80 size=1451", UNTOUCHED),
	       SEND(XDP_FROM_WIRE, "udp x:40000 > lb:80 first", UNTOUCHED),
	       SEND(XDP_FROM_WIRE, "udp x:40000 > lb:80 ttl=1", UNTOUCHED),
	       THEN(generation_moves),
	       SEND(XDP_FROM_WIRE, "udp x:40000 > lb:80", UNTOUCHED)),
	SCRIPT("XDP forwards open TCP to another node, and leaves its state to tc",
	       THEN(by_n2),
	       SEND_AS(FROM_WIRE, "tcp x:31000 > lb:80 S", TO_WIRE, "tcp n1:? > n2:8080 S"),
	       SEND_AS(FROM_WIRE, "tcp n2:8080 > n1:$ SA", TO_WIRE, "tcp lb:80 > x:31000 SA"),
	       SEND(XDP_FROM_WIRE, "tcp x:31000 > lb:80 A", UNTOUCHED),
	       SEND_AS(FROM_WIRE, "tcp x:31000 > lb:80 A", TO_WIRE, "tcp n1:$ > n2:8080 A"),
	       SEND_AS(XDP_FROM_WIRE, "tcp x:31000 > lb:80 A", TO_WIRE, "tcp n1:$ > n2:8080 A"),
	       SEND_AS(XDP_FROM_WIRE, "tcp n2:8080 > n1:$ A size=1500", TO_WIRE, "tcp lb:80 > x:31000 A size=1500"),
	       SEND(XDP_FROM_WIRE, "tcp x:31000 > lb:80 FA", UNTOUCHED)),
	SCRIPT("XDP leaves local backends to tc",
	       THEN(by_b),
	       SEND_AS(FROM_WIRE, "udp x:40000 > lb:80", TO_B, "udp n1:40000 > b:8080"),
	       SEND(XDP_FROM_WIRE, "udp x:40000 > lb:80", UNTOUCHED)),
};
/* clang-format on */

#define CLIENTS 400

/* The backends are ports 1 to count of pod b, except one. */
static void serve_ports(unsigned int count, unsigned int except, struct frontend_value frontend)
{
	char backends[4096] = "";

	for (unsigned int port = 1; port <= count; port++)
		if (port != except)
			sprintf(backends + strlen(backends), "b:%u ", port);
	rig_service("lb", 80, IPPROTO_UDP, backends, frontend);
}

static unsigned int backend_for(enum entrance from, const char *client, unsigned int port)
{
	struct frame frame;
	char packet[64];

	snprintf(packet, sizeof(packet), "udp %s:%u > lb:80", client, port);
	assert_int_equal(step_send(from, packet, &frame), TC_ACT_REDIRECT);
	return frame.bytes[frame.l4_off + 2] << 8 | frame.bytes[frame.l4_off + 3];
}

static void check_consistent_hashing(unsigned int count)
{
	unsigned int before[CLIENTS], moved = 0, distinct = 0;
	bool used[512] = {};

	rig_reset();
	serve_ports(count, 0, PLAIN);
	for (unsigned int i = 0; i < CLIENTS; i++) {
		before[i] = backend_for(FROM_WIRE, "x", 40000 + i);
		distinct += !used[before[i]];
		used[before[i]] = true;
	}
	assert_true(distinct > count * 9 / 10);

	/* As another node would choose, which has no entries and one backend fewer. */
	rig_reset();
	serve_ports(count, before[0], PLAIN);
	for (unsigned int i = 0; i < CLIENTS; i++) {
		unsigned int after = backend_for(FROM_WIRE, "x", 40000 + i);

		assert_int_not_equal(after, before[0]);
		moved += after != before[i] && before[i] != before[0];
	}
	assert_in_range(moved, 0, count <= 32 ? 0 : 3 * CLIENTS / count);
}

static void removing_a_backend_moves_few_other_outside_flows(void)
{
	check_consistent_hashing(5);
	check_consistent_hashing(100);
}

static void udp_flows_keep_a_backend_that_stays_in_a_large_set(void)
{
	unsigned int before[CLIENTS];

	serve_ports(300, 0, PLAIN);
	for (unsigned int i = 0; i < CLIENTS; i++)
		before[i] = backend_for(FROM_A, "a", 40000 + i);
	serve_ports(300, before[0], PLAIN);
	for (unsigned int i = 0; i < CLIENTS; i++)
		assert_int_equal(backend_for(FROM_A, "a", 40000 + i) == before[i],
				 before[i] != before[0]);
}

static int expire_affinity(const void *key, const void *value, void *context)
{
	struct affinity_value expired = *(const struct affinity_value *)value;

	expired.expires_seconds = 0;
	return table_put(rig, TABLE_AFFINITY, key, &expired);
}

static void affinity_holds_until_it_expires_or_its_backend_goes(void)
{
	const struct frontend_value sticky = { .affinity_id = 1, .affinity_seconds = 600 };
	unsigned int first, port = 40000;

	serve_ports(50, 0, sticky);
	first = backend_for(FROM_A, "a", port++);
	while (port < 40020)
		assert_int_equal(backend_for(FROM_A, "a", port++), first);

	serve_ports(50, first, sticky);
	assert_int_not_equal(backend_for(FROM_A, "a", port++), first);

	first = backend_for(FROM_A, "a", port++);
	do
		assert_int_equal(table_each(rig, TABLE_AFFINITY, expire_affinity, NULL), 0);
	while (backend_for(FROM_A, "a", port++) == first && port < 40040);
	assert_true(port < 40040);
}

static void affinity_holds_when_its_table_is_full(void)
{
	struct affinity_value value = { .expires_seconds = UINT32_MAX };
	struct affinity_key key = { .id = 100 };
	unsigned int first;

	while (!table_put(rig, TABLE_AFFINITY, &key, &value))
		key.id++;
	serve_ports(50, 0, (struct frontend_value){ .affinity_id = 1, .affinity_seconds = 600 });
	first = backend_for(FROM_A, "a", 40000);
	for (unsigned int port = 40001; port < 40020; port++)
		assert_int_equal(backend_for(FROM_A, "a", port), first);
}

static const struct scenario scenarios[] = {
	SCENARIO(removing_a_backend_moves_few_other_outside_flows),
	SCENARIO(udp_flows_keep_a_backend_that_stays_in_a_large_set),
	SCENARIO(affinity_holds_until_it_expires_or_its_backend_goes),
	SCENARIO(affinity_holds_when_its_table_is_full),
};

int main(void)
{
	return scripts_main("services", scripts, ARRAY_SIZE(scripts), scenarios,
			    ARRAY_SIZE(scenarios));
}
