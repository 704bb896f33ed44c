/*
 * Netlink over libmnl. A socket belongs to the network namespace that it was opened in. Functions
 * return 0 or a negative errno and never log; netlink_strerror() adds the kernel's explanation.
 * The kernel answers rtnetlink within the send, so only deleting a link (an RCU wait) is slow.
 */
#pragma once

#include <libmnl/libmnl.h>
#include <linux/rtnetlink.h>
#include <net/if.h>

#include "lib/base/mac.h"
#include "lib/base/util.h"
#include "weft/addr.h"

struct netlink;

/*
 * Takes one message, and must not use the socket that it came from. Any result but 0 ends the
 * callbacks, and is returned once the rest of the reply has been read.
 */
typedef int netlink_callback(const struct nlmsghdr *message, void *context);

/* Links, addresses, routes, rules and neighbours need the protocol NETLINK_ROUTE. */
int netlink_open(struct netlink **out, int protocol);
void netlink_close(struct netlink *netlink);
DEFINE_AUTO(struct netlink *, netlink_close)

/*
 * Starts a request in the socket's own 4 KiB buffer, with a zeroed family header of header_size
 * bytes at mnl_nlmsg_get_payload(). Add attributes with mnl_attr_put().
 */
struct nlmsghdr *netlink_begin(struct netlink *netlink, uint16_t type, uint16_t flags,
			       size_t header_size);

/*
 * Sends that request and waits for its acknowledgement or the end of its dump. The callback may be
 * NULL. -EINTR means that a dump was complete but raced with a change, and may have gaps.
 */
int netlink_send(struct netlink *netlink, netlink_callback *callback, void *context);

/* Describes an error that the socket's latest request returned. Valid until the next request. */
const char *netlink_strerror(struct netlink *netlink, int error);

/* Sorts a message's attributes into table[0..max], which is cleared first. */
void netlink_attributes(const struct nlmsghdr *message, size_t header_size,
			const struct nlattr **table, unsigned int max);
void netlink_nested(const struct nlattr *nest, const struct nlattr **table, unsigned int max);

/* ---- Events ---- */

/* Opens a non-blocking NETLINK_ROUTE socket that only receives these RTMGRP_* groups. */
int netlink_subscribe(struct netlink **out, unsigned int groups);
int netlink_fd(const struct netlink *netlink);

/* Reads a bounded number of waiting events. -ENOBUFS means that some were lost: list again. */
int netlink_read_events(struct netlink *netlink, netlink_callback *callback, void *context);

/* ---- Links ---- */

struct link_info {
	int ifindex;
	int master;	    /* 0 for none */
	int peer;	    /* IFLA_LINK: a veth's other end, in that end's namespace */
	unsigned int flags; /* IFF_* */
	uint16_t type;	    /* ARPHRD_* */
	uint32_t mtu;
	uint32_t gso_max_size; /* the kernel itself segments a packet of this size or more */
	uint8_t mac[MAC_SIZE];
	char name[IF_NAMESIZE];
	char kind[16];	 /* "veth", "vxlan"; empty for hardware */
	char alias[256]; /* IFLA_IFALIAS */
};

/* Each _parse() reads an RTM_NEW* or RTM_DEL* message; -ENOMSG if it is about something else. */
int link_parse(const struct nlmsghdr *message, struct link_info *out);

/* Both give -ENODEV if there is no such link. */
int link_get(struct netlink *netlink, int ifindex, struct link_info *out);
int link_find(struct netlink *netlink, const char *name, struct link_info *out);

/* Each _each() reads the whole dump first, so its callback may use the same socket. */
int link_each(struct netlink *netlink, int (*callback)(const struct link_info *link, void *context),
	      void *context);

/* Starts an RTM_NEWLINK request: with ifindex 0 it creates a link, otherwise it changes one. */
struct nlmsghdr *link_begin(struct netlink *netlink, int ifindex);

int link_set_up(struct netlink *netlink, int ifindex, bool up);

/* A gso_max_size of 0 keeps the link's. */
int link_set_sizes(struct netlink *netlink, int ifindex, uint32_t mtu, uint32_t gso_max_size);

/* Call before the link is up: it gets no link-local address, and so sends no DAD or RS. */
int link_skip_link_local(struct netlink *netlink, int ifindex);

/* Blocks for tens of milliseconds. Succeeds if the link is gone. */
int link_delete(struct netlink *netlink, int ifindex);

/* ---- Addresses ---- */

struct address_info {
	int ifindex;
	struct ip_prefix prefix; /* the address itself, with its subnet's length */
	uint32_t flags;		 /* IFA_F_* */
	uint8_t scope;		 /* RT_SCOPE_* */
};

int address_parse(const struct nlmsghdr *message, struct address_info *out);
int address_each(struct netlink *netlink,
		 int (*callback)(const struct address_info *address, void *context), void *context);

/* Adding an address, route or neighbour replaces one that exists. Deleting nothing succeeds. */
int address_add(struct netlink *netlink, const struct address_info *address);

/* ---- Routes ---- */

/* Marks the routes and neighbours that Weft made. iproute2 shows it as "proto 119". */
#define RTPROT_WEFT 119

struct route_info {
	struct ip_prefix dst;	/* a default route is addr_wildcard() with 96 or 0 bits */
	struct ip_addr gateway; /* unset for none; of a multipath route, the first */
	struct ip_addr source;	/* preferred; may be unset */
	int ifindex;
	uint32_t table;	  /* 0 stands for RT_TABLE_MAIN */
	uint32_t metric;  /* 0 for the family's default */
	uint32_t mtu;	  /* 0 for the link's */
	uint8_t protocol; /* 0 stands for RTPROT_WEFT */
	uint8_t type;	  /* 0 stands for RTN_UNICAST */
	bool onlink;
};

int route_parse(const struct nlmsghdr *message, struct route_info *out);

/* Both families, all tables. */
int route_each(struct netlink *netlink,
	       int (*callback)(const struct route_info *route, void *context), void *context);

/* The kernel's choice for a destination, as `ip route get` shows it. */
int route_lookup(struct netlink *netlink, const struct ip_addr *dst, struct route_info *out);
int route_add(struct netlink *netlink, const struct route_info *route);
int route_delete(struct netlink *netlink, const struct route_info *route);

/* ---- Rules ---- */

/* A rule that looks up a table. Its prefixes are of one family, and may have length 0. */
struct rule_info {
	struct ip_prefix from;
	struct ip_prefix to;
	char input[IF_NAMESIZE]; /* iif; empty for any */
	uint32_t priority;
	uint32_t table;
	uint32_t longer_than; /* suppress_prefixlength; 0 for none */
	uint8_t protocol;
};

int rule_each(struct netlink *netlink, int (*callback)(const struct rule_info *rule, void *context),
	      void *context);
int rule_add(struct netlink *netlink, const struct rule_info *rule);
int rule_delete(struct netlink *netlink, const struct rule_info *rule);

/* ---- Neighbours ---- */

struct neighbour_info {
	int ifindex;
	struct ip_addr addr;
	uint8_t mac[MAC_SIZE];
	uint16_t state; /* NUD_*; 0 stands for NUD_PERMANENT when adding */
};

int neighbour_parse(const struct nlmsghdr *message, struct neighbour_info *out);
int neighbour_each(struct netlink *netlink,
		   int (*callback)(const struct neighbour_info *neighbour, void *context),
		   void *context);

/* -ENOENT if the link has no entry for the address. */
int neighbour_get(struct netlink *netlink, int ifindex, const struct ip_addr *addr,
		  struct neighbour_info *out);
int neighbour_add(struct netlink *netlink, const struct neighbour_info *neighbour);
