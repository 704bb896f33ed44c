/*
 * Services for the host's own sockets. A destination with no usable backend is left as it is:
 * the uplink's hook then refuses or drops the packet, as it would a pod's.
 */
#pragma once

#include "service.h"

#define SOCKET_PROCEED 1

struct socket_call {
	struct socket_key socket; /* the address and port are replaced */
	__u8 proto;
};

WEFT_INLINE bool socket_begin(struct socket_call *call, struct bpf_sock_addr *ctx, const bool v6)
{
	const struct node_state *node = node_get();
	__u32 proto = ctx->protocol;
	__u32 port = *(volatile __u32 *)&ctx->user_port;

	if (!node || bpf_get_netns_cookie(ctx) != node->host_netns_cookie ||
	    (proto != IPPROTO_TCP && proto != IPPROTO_UDP))
		return false;
	*call = (struct socket_call){
		.socket = { .cookie = bpf_get_socket_cookie(ctx), .port = port },
		.proto = proto,
	};
	if (v6) {
#pragma unroll
		for (int i = 0; i < 4; i++)
			call->socket.backend.word[i] = *(volatile __u32 *)&ctx->user_ip6[i];
	} else {
		call->socket.backend = addr_from_v4(ctx->user_ip4);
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

/* An unconnected UDP socket asks for every datagram, and its cookie keeps it on one backend. */
static __noinline int socket_choose(struct socket_call *call)
{
	struct frontend_key meant = { call->socket.backend, call->socket.port, call->proto, 0 };
	struct ip_addr wildcard = addr_wildcard(addr_family(&meant.addr));
	const struct node_state *node = node_get();
	const struct frontend_key *known;
	struct frontend_value frontend;
	struct affinity_value backend;
	struct service_client client;
	int why;

	if (!node || addr_equal(&meant.addr, &wildcard) ||
	    !frontend_find(&frontend, &meant.addr, meant.port, meant.proto, false))
		return OUTCOME_ABSENT;
	client.addr = *addr_like(node->addr, &meant.addr);
	client.outside = false;
	client.consistent = call->proto == IPPROTO_UDP;
	client.hash = hash_mix(call->socket.cookie, client.addr.word[3]);
	why = service_choose(&backend, &frontend, &client);
	if (why)
		return why;

	call->socket.backend = backend.addr;
	call->socket.port = backend.port;
	known = bpf_map_lookup_elem(&weft_sockets, &call->socket);
	if (known && known->port == meant.port && addr_equal(&known->addr, &meant.addr))
		return 0;
	/* Without the record a UDP client would discard the replies, so leave that flow to tc. */
	if (bpf_map_update_elem(&weft_sockets, &call->socket, &meant, BPF_ANY) &&
	    call->proto == IPPROTO_UDP)
		return OUTCOME_ABSENT;
	return 0;
}

WEFT_INLINE int socket_translate(struct bpf_sock_addr *ctx, const bool v6)
{
	struct socket_call call;

	if (!socket_begin(&call, ctx, v6))
		return SOCKET_PROCEED;
	if (!socket_choose(&call))
		socket_set(ctx, &call.socket.backend, call.socket.port, v6);
	else if (call.proto == IPPROTO_UDP)
		/* The socket now addresses a former backend directly, and expects it to reply. */
		bpf_map_delete_elem(&weft_sockets, &call.socket);
	return SOCKET_PROCEED;
}

/* Shows the owner the address that it asked for. */
WEFT_INLINE int socket_restore(struct bpf_sock_addr *ctx, const bool v6)
{
	const struct frontend_key *meant;
	struct socket_call call;

	if (!socket_begin(&call, ctx, v6))
		return SOCKET_PROCEED;
	meant = bpf_map_lookup_elem(&weft_sockets, &call.socket);
	if (meant)
		socket_set(ctx, &meant->addr, meant->port, v6);
	return SOCKET_PROCEED;
}

#define SOCKET_HOOK(section, name, action, v6) \
	SEC("cgroup/" section)                 \
	int name(struct bpf_sock_addr *ctx)    \
	{                                      \
		return action(ctx, v6);        \
	}

SOCKET_HOOK("connect4", weft_connect4, socket_translate, false)
SOCKET_HOOK("connect6", weft_connect6, socket_translate, true)
SOCKET_HOOK("sendmsg4", weft_sendmsg4, socket_translate, false)
SOCKET_HOOK("sendmsg6", weft_sendmsg6, socket_translate, true)
SOCKET_HOOK("recvmsg4", weft_recvmsg4, socket_restore, false)
SOCKET_HOOK("recvmsg6", weft_recvmsg6, socket_restore, true)
SOCKET_HOOK("getpeername4", weft_peername4, socket_restore, false)
SOCKET_HOOK("getpeername6", weft_peername6, socket_restore, true)
