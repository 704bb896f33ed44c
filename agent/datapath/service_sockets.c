#include "agent/datapath/service_sockets.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "agent/datapath/internal.h"
#include "lib/addr.h"
#include "lib/netlink.h"

struct scan {
	const struct service_tables *tables;
	struct netlink *lister;
	struct netlink *aborter;
	uint64_t *aborted;
	int map_fd;
};

static void request_begin(struct netlink *netlink, uint16_t type, uint16_t flags, uint8_t af,
			  const struct inet_diag_sockid *id)
{
	struct nlmsghdr *message =
		netlink_begin(netlink, type, flags, sizeof(struct inet_diag_req_v2));

	*(struct inet_diag_req_v2 *)mnl_nlmsg_get_payload(message) = (struct inet_diag_req_v2){
		.sdiag_family = af,
		.sdiag_protocol = IPPROTO_UDP,
		.idiag_states = 1 << TCP_ESTABLISHED,
		.id = *id,
	};
}

static int visit_socket(const struct nlmsghdr *message, void *context)
{
	const struct inet_diag_msg *socket = mnl_nlmsg_get_payload(message);
	struct connected_value record;
	struct scan *scan = context;
	uint64_t cookie;
	int error;

	if (mnl_nlmsg_get_payload_len(message) < sizeof(*socket))
		return 0;
	cookie = (uint64_t)socket->id.idiag_cookie[1] << 32 | socket->id.idiag_cookie[0];
	if (bpf_map_lookup_elem(scan->map_fd, &cookie, &record) ||
	    service_tables_still_lead(scan->tables, &record))
		return 0;

	/* The kernel compares the cookie, so a socket that has taken this one's place is safe. */
	request_begin(scan->aborter, SOCK_DESTROY, 0, socket->idiag_family, &socket->id);
	error = netlink_send(scan->aborter, NULL, NULL);
	*scan->aborted += !error;
	return error == -ENOENT || error == -ESTALE ? 0 : error;
}

static int scan_family(struct scan *scan, uint8_t af)
{
	request_begin(scan->lister, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, af,
		      &(struct inet_diag_sockid){});
	return netlink_send(scan->lister, visit_socket, scan);
}

int service_sockets_abort_stale(struct datapath *datapath, const struct service_tables *tables,
				uint64_t *aborted)
{
	AUTO(netlink_close) struct netlink *lister = NULL;
	AUTO(netlink_close) struct netlink *aborter = NULL;
	int error = netlink_open(&lister, NETLINK_SOCK_DIAG);
	struct scan scan;

	if (!error)
		error = netlink_open(&aborter, NETLINK_SOCK_DIAG);
	if (error)
		return error;

	/* Aborting a socket can unhash it, and make a dump of several messages skip another. */
	scan = (struct scan){ tables, lister, aborter, aborted,
			      object_map_fd(datapath, "weft_connected") };
	for (int pass = 0; pass < 3; pass++) {
		uint64_t before = *aborted;

		error = scan_family(&scan, AF_INET) ?: scan_family(&scan, AF_INET6);
		if (error || *aborted == before)
			break;
	}
	return error;
}
