/* What the readers of iptables and of nftables share. */
#include "tools/node/doctor/firewall.h"

#include <errno.h>
#include <linux/netfilter/xt_addrtype.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/array.h"
#include "weft/cni.h"

int firewall_add(struct firewall *firewall, const struct firewall_rule *rule)
{
	if (rule->action == ACTION_OTHER || strncmp(rule->chain, "KUBE-", strlen("KUBE-")) == 0)
		return 0;
	return array_push(firewall->rules, firewall->count, *rule) ? 0 : -ENOMEM;
}

bool firewall_names_other_link(const char *name, size_t size)
{
	return memcmp(name, HOST_INTERFACE_PREFIX, MIN(size, strlen(HOST_INTERFACE_PREFIX))) != 0;
}

struct ip_prefix firewall_prefix(enum family family, const void *addr, const void *mask)
{
	struct ip_addr base = addr_from_bytes(family == FAMILY_V4 ? AF_INET : AF_INET6, addr);
	const uint8_t *bits = mask;
	unsigned int length = 0;

	while (length < 8 * addr_size(&base) && bits[length / 8] & 0x80 >> length % 8)
		length++;
	return length ? prefix_make(&base, length) : (struct ip_prefix){};
}

void xtables_read_match(struct firewall_rule *rule, const char *name, const void *data, size_t size)
{
	struct xt_addrtype_info_v1 types;

	if (strcmp(name, "set") == 0)
		rule->match.destination_in_set = true;
	if (strcmp(name, "addrtype") != 0 || size < sizeof(types))
		return;
	memcpy(&types, data, sizeof(types));
	if (types.dest == XT_ADDRTYPE_LOCAL && !(types.flags & XT_ADDRTYPE_INVERT_DEST))
		rule->match.local_only = true;
}

void xtables_read_target(struct firewall_rule *rule, const char *name)
{
	if (!strcmp(name, "DNAT") || !strcmp(name, "REDIRECT") || !strcmp(name, "TPROXY"))
		rule->action = ACTION_REDIRECT;
	else if (!strcmp(name, "REJECT"))
		rule->action = ACTION_DROP;
}
