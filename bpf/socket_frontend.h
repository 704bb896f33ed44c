/* Which Service a packet of the host was meant for, after the socket hooks chose its backend. */
#pragma once

#include "tables.h"

/* The frontend that the socket hooks replaced with this packet's destination, or NULL. */
WEFT_INLINE const struct frontend_key *frontend_dialled(struct __sk_buff *skb,
							const struct conn_key *key)
{
	const struct connected_value *connected;
	struct bpf_sock *socket = skb->sk;
	struct socket_key sender = {};

	if (!socket || !(socket = bpf_sk_fullsock(socket)))
		return NULL;
	if (key->proto == IPPROTO_TCP)
		return bpf_sk_storage_get(&weft_tcp_peers, socket, NULL, 0);
	if (key->proto != IPPROTO_UDP)
		return NULL;
	sender.cookie = bpf_get_socket_cookie(skb);
	sender.backend = key->tuple.daddr;
	sender.port = key->tuple.dport;
	connected = bpf_map_lookup_elem(&weft_connected, &sender.cookie);
	if (connected && connected->port == sender.port &&
	    addr_equal(&connected->backend, &sender.backend))
		return &connected->meant;
	return bpf_map_lookup_elem(&weft_sockets, &sender);
}
