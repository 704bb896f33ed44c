#include "agent/service/sockets.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>

#include "lib/addr.h"
#include "lib/netlink.h"

struct sweep {
	const struct service_tables *tables;
	struct netlink *lister;
	struct netlink *aborter;
	uint64_t *aborted;
};

static struct inet_diag_req_v2 *request_begin(struct netlink *netlink, uint16_t type,
					      uint16_t flags, uint8_t af)
{
	struct inet_diag_req_v2 *request =
		mnl_nlmsg_get_payload(netlink_begin(netlink, type, flags, sizeof(*request)));

	request->sdiag_family = af;
	request->sdiag_protocol = IPPROTO_UDP;
	request->idiag_states = 1 << TCP_ESTABLISHED;
	return request;
}

static int visit_socket(const struct nlmsghdr *message, void *context)
{
	const struct inet_diag_msg *socket = mnl_nlmsg_get_payload(message);
	struct sweep *sweep = context;
	struct ip_addr peer;
	uint64_t cookie;
	int error;

	if (mnl_nlmsg_get_payload_len(message) < sizeof(*socket))
		return 0;
	peer = addr_from_bytes(socket->idiag_family, socket->id.idiag_dst);
	cookie = (uint64_t)socket->id.idiag_cookie[1] << 32 | socket->id.idiag_cookie[0];
	if (!service_tables_socket_is_stale(sweep->tables, cookie, &peer, socket->id.idiag_dport))
		return 0;

	/* The kernel compares the cookie, so a socket that has taken this one's place is safe. */
	request_begin(sweep->aborter, SOCK_DESTROY, 0, socket->idiag_family)->id = socket->id;
	error = netlink_send(sweep->aborter, NULL, NULL);
	*sweep->aborted += !error;
	return error == -ENOENT || error == -ESTALE ? 0 : error;
}

static int sweep_family(struct sweep *sweep, uint8_t af)
{
	request_begin(sweep->lister, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, af);
	return netlink_send(sweep->lister, visit_socket, sweep);
}

int sockets_abort_stale(const struct service_tables *tables, uint64_t *aborted)
{
	AUTO(netlink_close) struct netlink *lister = NULL;
	AUTO(netlink_close) struct netlink *aborter = NULL;
	struct sweep sweep;
	uint64_t before;
	int error = netlink_open(&lister, NETLINK_SOCK_DIAG);

	if (!error)
		error = netlink_open(&aborter, NETLINK_SOCK_DIAG);
	if (error)
		return error;

	/* Aborting a socket can unhash it, and make a dump of several messages skip another. */
	sweep = (struct sweep){ tables, lister, aborter, aborted };
	for (int pass = 0; pass < 3; pass++) {
		before = *aborted;
		error = sweep_family(&sweep, AF_INET) ?: sweep_family(&sweep, AF_INET6);
		if (error || *aborted == before)
			break;
	}
	return error;
}
