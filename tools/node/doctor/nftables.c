/* Reads the rules of nftables over netlink. Those of iptables-nft are among them. */
#include "tools/node/doctor/firewall.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nf_tables_compat.h>
#include <linux/netfilter/nfnetlink.h>

#include "lib/linux/netlink.h"

#define HOOKED_MAX 256
#define EXPRESSION_ATTRIBUTES 16

/* What the last expression left in its register, for the comparison that follows it. */
enum operand {
	OPERAND_OTHER,
	OPERAND_SOURCE,
	OPERAND_DESTINATION,
	OPERAND_DESTINATION_TYPE,
	OPERAND_FAMILY,
	OPERAND_LINK_NAME,
	OPERAND_LINK_INDEX,
};

struct chain_name {
	char table[FIREWALL_NAME_SIZE];
	char chain[FIREWALL_NAME_SIZE];
};

struct reader {
	struct firewall *firewall;
	struct chain_name hooked[HOOKED_MAX];
	size_t hooked_count;

	struct firewall_rule rule;
	enum operand operand;
	enum family operand_family;
	uint8_t mask[sizeof(struct ip_addr)];
};

static const char *text_of(const struct nlattr *attribute)
{
	return attribute && mnl_attr_validate(attribute, MNL_TYPE_NUL_STRING) == 0
		       ? mnl_attr_get_str(attribute)
		       : "";
}

/* UINT32_MAX if it is absent. */
static uint32_t number_of(const struct nlattr *attribute)
{
	return attribute && mnl_attr_validate(attribute, MNL_TYPE_U32) == 0
		       ? ntohl(mnl_attr_get_u32(attribute))
		       : UINT32_MAX;
}

/* Copies up to 16 bytes of a constant, padded with zeroes, and returns how many it has. */
static size_t read_constant(uint8_t out[sizeof(struct ip_addr)], const struct nlattr *data)
{
	const struct nlattr *parts[NFTA_DATA_MAX + 1] = {};
	size_t size;

	memset(out, 0, sizeof(struct ip_addr));
	if (data)
		netlink_nested(data, parts, NFTA_DATA_MAX);
	size = parts[NFTA_DATA_VALUE] ? mnl_attr_get_payload_len(parts[NFTA_DATA_VALUE]) : 0;
	if (!size || size > sizeof(struct ip_addr))
		return 0;
	memcpy(out, mnl_attr_get_payload(parts[NFTA_DATA_VALUE]), size);
	return size;
}

/* A prefix that ends at a byte's edge is loaded only that far, and needs no mask. */
static void read_payload(struct reader *reader, const struct nlattr **fields)
{
	static const struct {
		uint32_t offset;
		enum family family;
		enum operand operand;
	} addresses[] = {
		{ 12, FAMILY_V4, OPERAND_SOURCE },
		{ 16, FAMILY_V4, OPERAND_DESTINATION },
		{ 8, FAMILY_V6, OPERAND_SOURCE },
		{ 24, FAMILY_V6, OPERAND_DESTINATION },
	};
	uint32_t size = number_of(fields[NFTA_PAYLOAD_LEN]);

	if (number_of(fields[NFTA_PAYLOAD_BASE]) != NFT_PAYLOAD_NETWORK_HEADER ||
	    size > sizeof(reader->mask))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
		if (addresses[i].offset != number_of(fields[NFTA_PAYLOAD_OFFSET]) ||
		    (reader->rule.match.family != FAMILY_COUNT &&
		     reader->rule.match.family != addresses[i].family))
			continue;
		reader->operand = addresses[i].operand;
		reader->operand_family = addresses[i].family;
		memset(reader->mask, 0, sizeof(reader->mask));
		memset(reader->mask, 0xff, size);
	}
}

static void read_meta(struct reader *reader, const struct nlattr **fields)
{
	uint32_t key = number_of(fields[NFTA_META_KEY]);

	if (key == NFT_META_NFPROTO)
		reader->operand = OPERAND_FAMILY;
	else if (key == NFT_META_IIFNAME)
		reader->operand = OPERAND_LINK_NAME;
	else if (key == NFT_META_IIF)
		reader->operand = OPERAND_LINK_INDEX;
}

static void read_fib(struct reader *reader, const struct nlattr **fields)
{
	if (number_of(fields[NFTA_FIB_RESULT]) == NFT_FIB_RESULT_ADDRTYPE &&
	    number_of(fields[NFTA_FIB_FLAGS]) & NFTA_FIB_F_DADDR)
		reader->operand = OPERAND_DESTINATION_TYPE;
}

static void read_mask(struct reader *reader, const struct nlattr **fields)
{
	read_constant(reader->mask, fields[NFTA_BITWISE_MASK]);
}

static void read_comparison(struct reader *reader, const struct nlattr **fields)
{
	struct rule_match *match = &reader->rule.match;
	uint8_t value[sizeof(struct ip_addr)];
	size_t size = read_constant(value, fields[NFTA_CMP_DATA]);
	char link[IF_NAMESIZE] = "";
	uint32_t number;

	if (number_of(fields[NFTA_CMP_OP]) != NFT_CMP_EQ)
		return;
	memcpy(&number, value, sizeof(number));
	switch (reader->operand) {
	case OPERAND_SOURCE:
		match->source = firewall_prefix(reader->operand_family, value, reader->mask);
		break;
	case OPERAND_DESTINATION:
		match->destination = firewall_prefix(reader->operand_family, value, reader->mask);
		break;
	case OPERAND_DESTINATION_TYPE:
		match->local_only = number == RTN_LOCAL;
		break;
	case OPERAND_FAMILY:
		match->family = value[0] == NFPROTO_IPV4 ? FAMILY_V4 : FAMILY_V6;
		break;
	case OPERAND_LINK_NAME:
		match->other_link = firewall_names_other_link((const char *)value, size);
		break;
	case OPERAND_LINK_INDEX:
		match->other_link = !if_indextoname(number, link) ||
				    firewall_names_other_link(link, sizeof(link));
		break;
	default:
		break;
	}
}

static void read_set(struct reader *reader, const struct nlattr **fields)
{
	reader->rule.match.destination_in_set |= reader->operand == OPERAND_DESTINATION;
}

static void read_verdict(struct reader *reader, const struct nlattr **fields)
{
	const struct nlattr *data[NFTA_DATA_MAX + 1] = {}, *verdict[NFTA_VERDICT_MAX + 1] = {};
	struct firewall_rule *rule = &reader->rule;

	if (fields[NFTA_IMMEDIATE_DATA])
		netlink_nested(fields[NFTA_IMMEDIATE_DATA], data, NFTA_DATA_MAX);
	if (data[NFTA_DATA_VERDICT])
		netlink_nested(data[NFTA_DATA_VERDICT], verdict, NFTA_VERDICT_MAX);
	if (number_of(verdict[NFTA_VERDICT_CODE]) == NF_DROP) {
		rule->action = ACTION_DROP;
	} else if (verdict[NFTA_VERDICT_CHAIN]) {
		rule->action = ACTION_JUMP;
		snprintf(rule->jump, sizeof(rule->jump), "%s",
			 text_of(verdict[NFTA_VERDICT_CHAIN]));
	}
}

static void read_nat(struct reader *reader, const struct nlattr **fields)
{
	if (number_of(fields[NFTA_NAT_TYPE]) == NFT_NAT_DNAT)
		reader->rule.action = ACTION_REDIRECT;
}

static void read_redirect(struct reader *reader, const struct nlattr **fields)
{
	reader->rule.action = ACTION_REDIRECT;
}

static void read_reject(struct reader *reader, const struct nlattr **fields)
{
	reader->rule.action = ACTION_DROP;
}

static void read_xtables_match(struct reader *reader, const struct nlattr **fields)
{
	const struct nlattr *info = fields[NFTA_MATCH_INFO];

	if (info)
		xtables_read_match(&reader->rule, text_of(fields[NFTA_MATCH_NAME]),
				   mnl_attr_get_payload(info), mnl_attr_get_payload_len(info));
}

static void read_xtables_target(struct reader *reader, const struct nlattr **fields)
{
	xtables_read_target(&reader->rule, text_of(fields[NFTA_TARGET_NAME]));
}

static const struct {
	const char *name;
	void (*read)(struct reader *reader, const struct nlattr **fields);
	bool uses_operand;
} expressions[] = {
	{ "payload", read_payload, false },
	{ "meta", read_meta, false },
	{ "fib", read_fib, false },
	{ "bitwise", read_mask, true },
	{ "cmp", read_comparison, true },
	{ "lookup", read_set, true },
	{ "range", read_set, true },
	{ "immediate", read_verdict, false },
	{ "nat", read_nat, false },
	{ "redir", read_redirect, false },
	{ "tproxy", read_redirect, false },
	{ "reject", read_reject, false },
	{ "match", read_xtables_match, false },
	{ "target", read_xtables_target, false },
};

static void read_expression(struct reader *reader, const struct nlattr *expression)
{
	const struct nlattr *parts[NFTA_EXPR_MAX + 1], *fields[EXPRESSION_ATTRIBUTES + 1] = {};
	size_t i = 0;

	netlink_nested(expression, parts, NFTA_EXPR_MAX);
	if (parts[NFTA_EXPR_DATA])
		netlink_nested(parts[NFTA_EXPR_DATA], fields, EXPRESSION_ATTRIBUTES);
	while (i < ARRAY_SIZE(expressions) &&
	       strcmp(expressions[i].name, text_of(parts[NFTA_EXPR_NAME])) != 0)
		i++;
	if (i == ARRAY_SIZE(expressions) || !expressions[i].uses_operand)
		reader->operand = OPERAND_OTHER;
	if (i < ARRAY_SIZE(expressions))
		expressions[i].read(reader, fields);
}

/* Returns false for kube-proxy's table, and for families that see no routed packets. */
static bool read_name(struct chain_name *out, enum family *family, const struct nlmsghdr *message,
		      const struct nlattr *table, const struct nlattr *chain)
{
	const struct nfgenmsg *header = mnl_nlmsg_get_payload(message);
	const char *name = text_of(table), *tool = "nftables table inet";
	bool of_iptables = !strcmp(name, "nat") || !strcmp(name, "mangle") ||
			   !strcmp(name, "raw") || !strcmp(name, "filter");

	*family = FAMILY_COUNT;
	if (header->nfgen_family == NFPROTO_IPV4) {
		*family = FAMILY_V4;
		tool = of_iptables ? "iptables-nft table" : "nftables table ip";
	} else if (header->nfgen_family == NFPROTO_IPV6) {
		*family = FAMILY_V6;
		tool = of_iptables ? "ip6tables-nft table" : "nftables table ip6";
	} else if (header->nfgen_family != NFPROTO_INET) {
		return false;
	}
	*out = (struct chain_name){};
	snprintf(out->table, sizeof(out->table), "%s %s", tool, name);
	snprintf(out->chain, sizeof(out->chain), "%s", text_of(chain));
	return strcmp(name, "kube-proxy") != 0;
}

static int read_chain(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *fields[NFTA_CHAIN_MAX + 1], *hook[NFTA_HOOK_MAX + 1] = {};
	struct reader *reader = context;
	struct chain_name name;
	enum family family;
	uint32_t number;

	netlink_attributes(message, sizeof(struct nfgenmsg), fields, NFTA_CHAIN_MAX);
	if (fields[NFTA_CHAIN_HOOK])
		netlink_nested(fields[NFTA_CHAIN_HOOK], hook, NFTA_HOOK_MAX);
	number = number_of(hook[NFTA_HOOK_HOOKNUM]);
	if ((number != NF_INET_PRE_ROUTING && number != NF_INET_FORWARD) ||
	    !read_name(&name, &family, message, fields[NFTA_CHAIN_TABLE], fields[NFTA_CHAIN_NAME]))
		return 0;
	if (reader->hooked_count == HOOKED_MAX)
		return -E2BIG;
	reader->hooked[reader->hooked_count++] = name;
	return 0;
}

/* The kernel lists rules chain by chain, in their order. */
static int read_rule(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *fields[NFTA_RULE_MAX + 1], *expression;
	struct reader *reader = context;
	struct firewall_rule *rule = &reader->rule;
	struct chain_name name;
	enum family family;
	bool same_chain;

	netlink_attributes(message, sizeof(struct nfgenmsg), fields, NFTA_RULE_MAX);
	if (!fields[NFTA_RULE_EXPRESSIONS] ||
	    !read_name(&name, &family, message, fields[NFTA_RULE_TABLE], fields[NFTA_RULE_CHAIN]))
		return 0;
	same_chain = !strcmp(rule->table, name.table) && !strcmp(rule->chain, name.chain);
	*rule = (struct firewall_rule){ .number = same_chain ? rule->number + 1 : 1,
					.match.family = family };
	memcpy(rule->table, name.table, sizeof(name.table));
	memcpy(rule->chain, name.chain, sizeof(name.chain));
	for (size_t i = 0; i < reader->hooked_count; i++)
		rule->hooked |= memcmp(&reader->hooked[i], &name, sizeof(name)) == 0;

	reader->operand = OPERAND_OTHER;
	mnl_attr_for_each_nested(expression, fields[NFTA_RULE_EXPRESSIONS]) {
		read_expression(reader, expression);
	}
	return firewall_add(reader->firewall, rule);
}

static int dump(struct netlink *netlink, uint16_t request, netlink_callback *callback,
		struct reader *reader)
{
	netlink_begin(netlink, NFNL_SUBSYS_NFTABLES << 8 | request, NLM_F_DUMP,
		      sizeof(struct nfgenmsg));
	return netlink_send(netlink, callback, reader);
}

int nftables_read(struct firewall *firewall)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	AUTO(free) struct reader *reader = calloc(1, sizeof(*reader));
	int err = reader ? netlink_open(&netlink, NETLINK_NETFILTER) : -ENOMEM;

	if (!err)
		err = dump(netlink, NFT_MSG_GETCHAIN, read_chain, reader);
	/* These are the answers of a kernel without nfnetlink, and of one without nftables. */
	if (err == -EPROTONOSUPPORT || err == -EINVAL)
		return 0;
	if (err)
		return err;
	reader->firewall = firewall;
	return dump(netlink, NFT_MSG_GETRULE, read_rule, reader);
}
