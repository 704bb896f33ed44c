/*
 * Socket-level load balancing for the host's own sockets: connect() and sendmsg() get a backend in
 * place of a frontend, and recvmsg() and getpeername() show the frontend again.
 *
 * A frontend with no usable backend is left as it is. The tc hook of the uplink or of loopback then
 * rejects, drops or translates each packet, as it would a pod's. flow/socket_failover.h takes over
 * when the backend of a connected UDP socket is removed.
 */
#pragma once

#include "bpf/service/select.h"

#define SOCKET_PROCEED 1

/* The same on amd64 and arm64. */
#define SOL_SOCKET 1
#define SO_REUSEADDR 2
#define SO_REUSEPORT 15

struct socket_call {
	__u64 cookie;
	struct frontend_key peer; /* the address in the system call, before this hook changes it */
};

/* Fills *call. False unless this is a TCP or UDP socket in the host's network namespace. */
WEFT_INLINE bool socket_begin(struct socket_call *call, struct bpf_sock_addr *ctx, const bool v6)
{
	const struct node_state *node = node_get();
	__u32 proto = ctx->protocol;
	__u32 port = *(volatile __u32 *)&ctx->user_port;

	if (!node || bpf_get_netns_cookie(ctx) != node->host_netns_cookie ||
	    (proto != IPPROTO_TCP && proto != IPPROTO_UDP))
		return false;
	*call = (struct socket_call){
		.cookie = bpf_get_socket_cookie(ctx),
		.peer = { .port = port, .proto = proto },
	};
	if (v6) {
#pragma unroll
		for (int i = 0; i < 4; i++)
			call->peer.addr.word[i] = *(volatile __u32 *)&ctx->user_ip6[i];
	} else {
		call->peer.addr = addr_from_v4(ctx->user_ip4);
	}
	return true;
}

WEFT_INLINE void socket_set(struct bpf_sock_addr *ctx, const struct ip_addr *addr, __be16 port,
			    const bool v6)
{
	*(volatile __u32 *)&ctx->user_port = port;
	if (!v6) {
		ctx->user_ip4 = addr->word[3];
		return;
	}
#pragma unroll
	for (int i = 0; i < 4; i++)
		*(volatile __u32 *)&ctx->user_ip6[i] = addr->word[i];
}

WEFT_INLINE bool frontend_key_equal(const struct frontend_key *a, const struct frontend_key *b)
{
	return a->port == b->port && addr_equal(&a->addr, &b->addr);
}

WEFT_INLINE struct socket_key socket_key_of(const struct socket_call *call)
{
	return (struct socket_key){
		.cookie = call->cookie,
		.backend = call->peer.addr,
		.port = call->peer.port,
	};
}

/* The hook runs for each datagram of an unconnected UDP socket, which should keep its backend. */
WEFT_INLINE bool socket_last_backend(const struct socket_call *call,
				     const struct frontend_value *frontend,
				     const struct ip_addr *client, struct socket_key *chosen)
{
	struct socket_key key = socket_key_of(call);
	const struct frontend_key *last;

	key.is_choice = true;
	last = bpf_map_lookup_elem(&weft_sockets, &key);
	if (!last)
		return false;
	chosen->backend = last->addr;
	chosen->port = last->port;
	return frontend_admits(frontend, client) &&
	       backend_keeps_flows(frontend, false, &chosen->backend, chosen->port);
}

/* If this entry is evicted, the socket's cookie picks the same backend from the same set. */
WEFT_INLINE void socket_remember(const struct socket_call *call, const struct socket_key *chosen)
{
	struct frontend_key backend = { .addr = chosen->backend, .port = chosen->port };
	struct socket_key key = socket_key_of(call);

	key.is_choice = true;
	bpf_map_update_elem(&weft_sockets, &key, &backend, BPF_ANY);
}

static __noinline int socket_choose(const struct socket_call *call, struct socket_key *chosen,
				    bool connecting)
{
	const struct frontend_key *key = &call->peer;
	struct ip_addr wildcard = addr_wildcard(addr_family(&key->addr));
	const struct node_state *node = node_get();
	struct frontend_value frontend;
	struct affinity_value backend;
	struct service_client client;
	int why;

	if (!node || addr_equal(&key->addr, &wildcard) ||
	    !frontend_find(&frontend, &key->addr, key->port, key->proto, false))
		return OUTCOME_ABSENT;
	client.addr = *addr_of_family(node->addr, &key->addr);
	client.outside = false;
	client.consistent = key->proto == IPPROTO_UDP;
	client.hash = hash_mix(call->cookie, client.addr.word[3]);
	if (!connecting && socket_last_backend(call, &frontend, &client.addr, chosen))
		return 0;
	why = service_choose(&backend, &frontend, &client);
	if (why)
		return why;
	chosen->backend = backend.addr;
	chosen->port = backend.port;
	if (!connecting)
		socket_remember(call, chosen);
	return 0;
}

/*
 * Records the frontend for reverse translation. False means that this is impossible, as when the
 * socket uses two Services that share a backend, and that the flow must be left to tc.
 */
WEFT_INLINE bool socket_note_udp(const struct socket_call *call, const struct socket_key *chosen,
				 const bool connecting)
{
	const struct frontend_key *known;

	if (connecting) {
		struct connected_value record = { call->peer, chosen->backend, chosen->port, 0 };

		if (!bpf_map_update_elem(&weft_connected, &call->cookie, &record, BPF_ANY))
			return true;
		bpf_map_delete_elem(&weft_connected, &call->cookie);
		return false;
	}
	known = bpf_map_lookup_elem(&weft_sockets, chosen);
	if (known && frontend_key_equal(known, &call->peer))
		return true;
	return !known && !bpf_map_update_elem(&weft_sockets, chosen, &call->peer, BPF_ANY);
}

/* A socket that now addresses a former backend directly expects that backend to reply. */
WEFT_INLINE void socket_forget(struct bpf_sock_addr *ctx, const struct socket_call *call,
			       const bool connecting)
{
	struct socket_key key = socket_key_of(call);

	if (call->peer.proto == IPPROTO_TCP) {
		bpf_sk_storage_delete(&weft_tcp_peers, ctx->sk);
		return;
	}
	bpf_map_delete_elem(&weft_sockets, &key);
	if (connecting)
		bpf_map_delete_elem(&weft_connected, &call->cookie);
}

/*
 * A connected socket may still pass an address to sendmsg(), but receives only from its peer, so it
 * must not get another backend. Returns whether the destination is settled.
 */
WEFT_INLINE bool socket_send_connected(struct bpf_sock_addr *ctx, const struct socket_call *call,
				       const bool v6)
{
	const struct connected_value *record;

	if (ctx->sk->state != BPF_TCP_ESTABLISHED)
		return false;
	record = bpf_map_lookup_elem(&weft_connected, &call->cookie);
	if (!record)
		return true;
	if (!frontend_key_equal(&record->frontend, &call->peer))
		return false;
	socket_set(ctx, &record->backend, record->port, v6);
	return true;
}

WEFT_INLINE bool socket_has_option(struct bpf_sock_addr *ctx, int option)
{
	int value = 0;

	return !bpf_getsockopt(ctx, SOL_SOCKET, option, &value, sizeof(value)) && value;
}

/*
 * Two sockets that are bound to one port would have the same tuple if they got the same backend. So
 * they are left to tc, which can change a source port. Linux 5.15 cannot read SO_REUSEADDR here.
 */
WEFT_INLINE bool socket_shares_port(struct bpf_sock_addr *ctx, const struct socket_call *call)
{
	struct node_state *node = node_get();

	if (!node || !ctx->sk->src_port ||
	    (!socket_has_option(ctx, SO_REUSEADDR) && !socket_has_option(ctx, SO_REUSEPORT)))
		return false;
	if (call->peer.proto == IPPROTO_TCP && (addr_is_loopback(&call->peer.addr) ||
						route_find(&call->peer.addr).kind == ROUTE_LOCAL))
		node->loopback_tcp = true;
	return true;
}

WEFT_INLINE int socket_translate(struct bpf_sock_addr *ctx, const bool v6, const bool connecting)
{
	struct socket_call call;
	struct socket_key chosen = {};

	if (!socket_begin(&call, ctx, v6) || (!connecting && socket_send_connected(ctx, &call, v6)))
		return SOCKET_PROCEED;
	chosen.cookie = call.cookie;
	if (socket_choose(&call, &chosen, connecting) ||
	    (connecting && socket_shares_port(ctx, &call))) {
		socket_forget(ctx, &call, connecting);
		return SOCKET_PROCEED;
	}
	if (call.peer.proto == IPPROTO_TCP) {
		struct frontend_key *frontend = bpf_sk_storage_get(&weft_tcp_peers, ctx->sk, NULL,
								   BPF_SK_STORAGE_GET_F_CREATE);

		if (frontend)
			*frontend = call.peer;
	} else if (!socket_note_udp(&call, &chosen, connecting)) {
		return SOCKET_PROCEED;
	}
	socket_set(ctx, &chosen.backend, chosen.port, v6);
	return SOCKET_PROCEED;
}

WEFT_INLINE int socket_connect(struct bpf_sock_addr *ctx, const bool v6)
{
	return socket_translate(ctx, v6, true);
}

WEFT_INLINE int socket_send(struct bpf_sock_addr *ctx, const bool v6)
{
	return socket_translate(ctx, v6, false);
}

WEFT_INLINE const struct frontend_key *socket_udp_frontend(const struct bpf_sock_addr *ctx,
							   const struct socket_call *call)
{
	const struct connected_value *record = bpf_map_lookup_elem(&weft_connected, &call->cookie);
	struct socket_key key = socket_key_of(call);

	if (record && ctx->sk->state == BPF_TCP_ESTABLISHED && record->port == key.port &&
	    addr_equal(&record->backend, &key.backend))
		return &record->frontend;
	return bpf_map_lookup_elem(&weft_sockets, &key);
}

/* Shows the application the frontend that it asked for, in place of the backend. */
WEFT_INLINE int socket_reverse_translate(struct bpf_sock_addr *ctx, const bool v6)
{
	const struct frontend_key *frontend;
	struct socket_call call;

	if (!socket_begin(&call, ctx, v6))
		return SOCKET_PROCEED;
	if (call.peer.proto == IPPROTO_TCP)
		frontend = bpf_sk_storage_get(&weft_tcp_peers, ctx->sk, NULL, 0);
	else
		frontend = socket_udp_frontend(ctx, &call);
	if (frontend)
		socket_set(ctx, &frontend->addr, frontend->port, v6);
	return SOCKET_PROCEED;
}

#define SOCKET_HOOK(section, name, action, v6) \
	SEC("cgroup/" section)                 \
	int name(struct bpf_sock_addr *ctx)    \
	{                                      \
		return action(ctx, v6);        \
	}

SOCKET_HOOK("connect4", weft_connect4, socket_connect, false)
SOCKET_HOOK("connect6", weft_connect6, socket_connect, true)
SOCKET_HOOK("sendmsg4", weft_sendmsg4, socket_send, false)
SOCKET_HOOK("sendmsg6", weft_sendmsg6, socket_send, true)
SOCKET_HOOK("recvmsg4", weft_recvmsg4, socket_reverse_translate, false)
SOCKET_HOOK("recvmsg6", weft_recvmsg6, socket_reverse_translate, true)
SOCKET_HOOK("getpeername4", weft_peername4, socket_reverse_translate, false)
SOCKET_HOOK("getpeername6", weft_peername6, socket_reverse_translate, true)

SEC("cgroup/sock_release")
int weft_release(struct bpf_sock *socket)
{
	__u64 cookie;

	if (socket->protocol == IPPROTO_UDP) {
		cookie = bpf_get_socket_cookie(socket);
		bpf_map_delete_elem(&weft_connected, &cookie);
	}
	return SOCKET_PROCEED;
}
