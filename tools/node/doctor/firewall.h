/* The host's netfilter rules, reduced to what says whether a pod's packet would have met them. */
#pragma once

#include <net/if.h>
#include <stddef.h>

#include "lib/base/addr.h"

#define FIREWALL_NAME_SIZE 96

enum rule_action {
	ACTION_OTHER,
	ACTION_JUMP,
	ACTION_REDIRECT, /* DNAT, REDIRECT or TPROXY */
	ACTION_DROP,	 /* or REJECT */
};

/* A match that is negated, or not understood, is left out and so counts as matching. */
struct rule_match {
	enum family family;	 /* FAMILY_COUNT for both */
	struct ip_prefix source; /* these two have no bits if they are absent */
	struct ip_prefix destination;
	bool destination_in_set;
	bool local_only; /* the destination is an address of the host */
	bool other_link; /* it names an input link that is not a pod's */
};

struct firewall_rule {
	char table[FIREWALL_NAME_SIZE]; /* with its tool: "iptables-legacy table nat" */
	char chain[FIREWALL_NAME_SIZE];
	char jump[FIREWALL_NAME_SIZE];
	unsigned int number; /* in its chain, from 1 */
	bool hooked;	     /* its chain is at the prerouting or the forward hook */
	enum rule_action action;
	struct rule_match match;
	bool reported;
};

struct firewall {
	struct firewall_rule *rules;
	size_t count;
};

/* Keeps a copy, unless the rule is kube-proxy's or the kubelet's, or cannot matter. */
int firewall_add(struct firewall *firewall, const struct firewall_rule *rule);

/* Whether no pod's link can match this name. `size` counts the NUL, unless it is a wildcard. */
bool firewall_names_other_link(const char *name, size_t size);

/* The prefix of an address and a mask, as the kernel holds them. */
struct ip_prefix firewall_prefix(enum family family, const void *addr, const void *mask);

/* These read the extensions of iptables, which iptables-nft uses too. */
void xtables_read_match(struct firewall_rule *rule, const char *name, const void *data,
			size_t size);
void xtables_read_target(struct firewall_rule *rule, const char *name);

/* Each returns 0, also for a kernel that lacks the subsystem, or a negative errno. */
int iptables_read(struct firewall *firewall);
int nftables_read(struct firewall *firewall);
