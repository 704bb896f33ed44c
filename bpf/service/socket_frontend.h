/*
 * The socket hooks (hooks/socket.h) replace a frontend with a backend before any packet exists.
 * These functions let tc find out which frontend the application had asked for.
 */
#pragma once

#include "bpf/base/maps.h"

/* The weft_connected record of the socket that sent this UDP packet to its peer, or NULL. */
WEFT_INLINE const struct connected_value *socket_connected(struct __sk_buff *skb,
							   const struct conn_key *key)
{
	const struct connected_value *record;
	const struct bpf_sock *socket;
	__u64 cookie;

	if (key->scope != SCOPE_HOST || key->proto != IPPROTO_UDP)
		return NULL;
	socket = skb->sk;
	if (!socket || socket->state != BPF_TCP_ESTABLISHED)
		return NULL;
	cookie = bpf_get_socket_cookie(skb);
	record = bpf_map_lookup_elem(&weft_connected, &cookie);
	if (!record || record->port != key->tuple.dport ||
	    !addr_equal(&record->backend, &key->tuple.daddr))
		return NULL;
	return record;
}

/* The frontend that the socket hooks replaced with this packet's destination, or NULL. */
WEFT_INLINE const struct frontend_key *socket_frontend_find(struct __sk_buff *skb,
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
	connected = socket_connected(skb, key);
	if (connected)
		return &connected->frontend;
	sender.cookie = bpf_get_socket_cookie(skb);
	sender.backend = key->tuple.daddr;
	sender.port = key->tuple.dport;
	return bpf_map_lookup_elem(&weft_sockets, &sender);
}
