/* The tables of network policy. */
#pragma once

#include "weft/addr.h"

/*
 * ---- Policy ----
 * A peer's class is its __u32 in weft_peers (a hash of struct ip_addr), else in weft_prefixes (a
 * trie of struct ip_prefix), else CLASS_ANY. The verdict is the longest match in the weft_rules
 * trie for (set, class, protocol, port), else for (set, CLASS_ANY, protocol, port), else
 * VERDICT_ISOLATED. ICMP's port is its type, and other protocols without ports have port 0.
 */

#define CLASS_ANY 0

/* A pod's own node is looked up under this class alone, and passes if nothing matches. */
#define CLASS_HOST 2

/* The protocol that is looked up, with port 0, for a fragment that arrives before the first. */
#define RULE_PROTO_FRAGMENT 44

/*
 * A set with rules about DNS names has further entries, each for a part of its rules. An ingress
 * set may have them for outside clients that another node forwards. If not, VARIANT_WHOLE applies.
 */
enum rule_variant {
	VARIANT_WHOLE,		   /* all rules, of which those by name match nothing */
	VARIANT_AUTOMATON,	   /* one entry, whose value is the id in weft_patterns */
	VARIANT_UNFILTERED,	   /* without the rules that allow only some queries */
	VARIANT_RESOLVERS,	   /* only the rules about queries, which name trusted resolvers */
	VARIANT_CLUSTER_RESOLVERS, /* those of them that are cluster-wide */
	VARIANT_OUTSIDE, /* allows every address outside the cluster, if a pattern needs to know */
	VARIANT_FORWARDED_V4, /* all rules, of which Cilium's take the peer for the world */
	VARIANT_FORWARDED_V6,
	VARIANT_FIRST_RULE, /* from here on: as if one rule's patterns had matched */
};

struct rule_key {
	__u32 bits; /* from RULE_BITS_CLASS, for every protocol, to RULE_BITS_PORT, for one port */
	__u32 set;
	__u32 peer_class;
	__u32 variant; /* enum rule_variant */
	__u8 proto;
	__u8 port[2]; /* network order */
	__u8 pad;
};
ASSERT_SIZE(rule_key, 20);

#define RULE_BITS_CLASS 96
#define RULE_BITS_PROTO 104
#define RULE_BITS_PORT 120

enum verdict {
	VERDICT_ALLOW,
	VERDICT_AUDIT,	  /* passes, but would be dropped */
	VERDICT_ISOLATED, /* nothing allows it; a pod that reaches itself by a Service is exempt */
	VERDICT_DENY,	  /* a rule denies it */
};

/* A weft_rules value is a __u32: a verdict, and the agent's id for what decided it (0 for none). */
#define DECISION_RULE_BITS 30
#define DECISION(verdict, rule) ((__u32)(verdict) << DECISION_RULE_BITS | (rule))
#define DECISION_VERDICT(decision) ((enum verdict)((decision) >> DECISION_RULE_BITS))
#define DECISION_RULE(decision) ((decision) & ((1U << DECISION_RULE_BITS) - 1))
