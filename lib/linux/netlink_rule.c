/* Routing rules, of both families. */
#include "lib/linux/netlink_internal.h"

#include <errno.h>
#include <linux/fib_rules.h>

#include "lib/base/addr.h"

static struct ip_prefix attribute_prefix(const struct nlattr *attribute, int af, uint8_t length)
{
	struct ip_addr addr = addr_wildcard(af == AF_INET ? FAMILY_V4 : FAMILY_V6);

	if (attribute && mnl_attr_get_payload_len(attribute) == addr_size(&addr))
		addr = addr_from_bytes(af, mnl_attr_get_payload(attribute));
	return prefix_make(&addr, length);
}

static int parse_rule(const struct nlmsghdr *message, void *item)
{
	const struct fib_rule_hdr *header = mnl_nlmsg_get_payload(message);
	const struct nlattr *table[FRA_MAX + 1];
	struct rule_info *rule = item;
	uint32_t suppress;

	if (message->nlmsg_type != RTM_NEWRULE ||
	    mnl_nlmsg_get_payload_len(message) < sizeof(*header) ||
	    (header->family != AF_INET && header->family != AF_INET6) ||
	    header->action != FR_ACT_TO_TBL)
		return -ENOMSG;
	netlink_attributes(message, sizeof(*header), table, FRA_MAX);
	suppress = attribute_u32(table[FRA_SUPPRESS_PREFIXLEN]);
	*rule = (struct rule_info){
		.from = attribute_prefix(table[FRA_SRC], header->family, header->src_len),
		.to = attribute_prefix(table[FRA_DST], header->family, header->dst_len),
		.priority = attribute_u32(table[FRA_PRIORITY]),
		.table = table[FRA_TABLE] ? attribute_u32(table[FRA_TABLE]) : header->table,
		.longer_than = suppress == UINT32_MAX ? 0 : suppress,
		.protocol = table[FRA_PROTOCOL] ? mnl_attr_get_u8(table[FRA_PROTOCOL]) : 0,
	};
	attribute_text(table[FRA_IIFNAME], rule->input, sizeof(rule->input));
	return 0;
}

int rule_each(struct netlink *netlink, int (*callback)(const struct rule_info *rule, void *context),
	      void *context)
{
	netlink_begin(netlink, RTM_GETRULE, NLM_F_DUMP, sizeof(struct fib_rule_hdr));
	return listing_each(netlink, struct rule_info, parse_rule, callback, context);
}

static int send_rule(struct netlink *netlink, uint16_t type, uint16_t flags,
		     const struct rule_info *rule)
{
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(struct fib_rule_hdr));
	struct fib_rule_hdr *header = mnl_nlmsg_get_payload(message);
	const struct ip_addr *from = &rule->from.addr, *to = &rule->to.addr;

	header->family = addr_af(from);
	header->action = FR_ACT_TO_TBL;
	header->src_len = prefix_length(&rule->from);
	header->dst_len = prefix_length(&rule->to);
	if (header->src_len)
		mnl_attr_put(message, FRA_SRC, addr_size(from), addr_bytes(from));
	if (header->dst_len)
		mnl_attr_put(message, FRA_DST, addr_size(to), addr_bytes(to));
	if (rule->input[0])
		mnl_attr_put_strz(message, FRA_IIFNAME, rule->input);
	if (rule->longer_than)
		mnl_attr_put_u32(message, FRA_SUPPRESS_PREFIXLEN, rule->longer_than);
	mnl_attr_put_u32(message, FRA_PRIORITY, rule->priority);
	mnl_attr_put_u32(message, FRA_TABLE, rule->table);
	mnl_attr_put_u8(message, FRA_PROTOCOL, rule->protocol);
	return netlink_send(netlink, NULL, NULL);
}

int rule_add(struct netlink *netlink, const struct rule_info *rule)
{
	int err = send_rule(netlink, RTM_NEWRULE, NLM_F_CREATE | NLM_F_EXCL, rule);

	return err == -EEXIST ? 0 : err;
}

int rule_delete(struct netlink *netlink, const struct rule_info *rule)
{
	int err = send_rule(netlink, RTM_DELRULE, 0, rule);

	return err == -ENOENT ? 0 : err;
}
