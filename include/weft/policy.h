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

/* What a pod's own node sends it is looked up under this class alone, and passes if nothing
 * matches. */
#define CLASS_HOST 2

/* The protocol that is looked up, with port 0, for a fragment that arrives before the first. */
#define RULE_PROTO_FRAGMENT 44

struct rule_key {
	__u32 bits; /* 64 for every protocol, 72 for every port, 88 for one port */
	__u32 set;
	__u32 peer_class;
	__u8 proto;
	__u8 port[2]; /* network order */
	__u8 pad;
};
ASSERT_SIZE(rule_key, 16);

#define RULE_BITS_CLASS 64
#define RULE_BITS_PROTO 72
#define RULE_BITS_PORT 88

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
