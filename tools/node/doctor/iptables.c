/* Reads the rules of iptables-legacy, which the kernel hands over as one block for each table. */
#include "tools/node/doctor/firewall.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include <linux/netfilter_ipv4/ip_tables.h>
#include <linux/netfilter_ipv6/ip6_tables.h>

#include "lib/base/util.h"

#define READ_ATTEMPTS 3

/* The two families differ only in their entries: their requests have the same layout. */
static const struct {
	const char *tool;
	const char *names;
	int domain, level;
	size_t entry_size;
} families[FAMILY_COUNT] = {
	{ "iptables-legacy", "/proc/net/ip_tables_names", AF_INET, IPPROTO_IP,
	  sizeof(struct ipt_entry) },
	{ "ip6tables-legacy", "/proc/net/ip6_tables_names", AF_INET6, IPPROTO_IPV6,
	  sizeof(struct ip6t_entry) },
};

struct table {
	enum family family;
	struct ipt_getinfo info;
	const char *entries;
};

struct entry_offsets {
	size_t target, next;
};

static bool names_other_link(const char *name, const unsigned char *mask)
{
	return firewall_names_other_link(name, strnlen((const char *)mask, IFNAMSIZ));
}

static struct entry_offsets read_ipv4(struct rule_match *match, const struct ipt_entry *entry)
{
	const struct ipt_ip *ip = &entry->ip;

	if (!(ip->invflags & IPT_INV_SRCIP))
		match->source = firewall_prefix(FAMILY_V4, &ip->src, &ip->smsk);
	if (!(ip->invflags & IPT_INV_DSTIP))
		match->destination = firewall_prefix(FAMILY_V4, &ip->dst, &ip->dmsk);
	if (!(ip->invflags & IPT_INV_VIA_IN))
		match->other_link = names_other_link(ip->iniface, ip->iniface_mask);
	return (struct entry_offsets){ entry->target_offset, entry->next_offset };
}

static struct entry_offsets read_ipv6(struct rule_match *match, const struct ip6t_entry *entry)
{
	const struct ip6t_ip6 *ip = &entry->ipv6;

	if (!(ip->invflags & IP6T_INV_SRCIP))
		match->source = firewall_prefix(FAMILY_V6, &ip->src, &ip->smsk);
	if (!(ip->invflags & IP6T_INV_DSTIP))
		match->destination = firewall_prefix(FAMILY_V6, &ip->dst, &ip->dmsk);
	if (!(ip->invflags & IP6T_INV_VIA_IN))
		match->other_link = names_other_link(ip->iniface, ip->iniface_mask);
	return (struct entry_offsets){ entry->target_offset, entry->next_offset };
}

/* A user's chain begins with an entry whose target is an error, and holds the chain's name. */
static bool read_chain_name(char name[FIREWALL_NAME_SIZE], const void *target)
{
	const struct xt_error_target *error = target;

	if (strcmp(error->target.u.user.name, XT_ERROR_TARGET) != 0)
		return false;
	snprintf(name, FIREWALL_NAME_SIZE, "%.*s", (int)sizeof(error->errorname), error->errorname);
	return true;
}

/* A verdict that is not negative is the offset of a chain's first rule, which follows its name. */
static void read_verdict(struct firewall_rule *rule, const struct table *table, int verdict)
{
	const int name_size = XT_ALIGN(sizeof(struct xt_error_target));

	if (verdict == -NF_DROP - 1)
		rule->action = ACTION_DROP;
	else if (verdict >= name_size && (unsigned int)verdict < table->info.size &&
		 read_chain_name(rule->jump, table->entries + verdict - name_size))
		rule->action = ACTION_JUMP;
}

static void read_extensions(struct firewall_rule *rule, const struct table *table,
			    const char *entry, size_t target_offset)
{
	const struct xt_standard_target *target = (const void *)(entry + target_offset);
	size_t at = families[table->family].entry_size;

	while (at < target_offset) {
		const struct xt_entry_match *match = (const void *)(entry + at);

		xtables_read_match(rule, match->u.user.name, match->data,
				   match->u.match_size - sizeof(*match));
		at += match->u.match_size;
	}
	if (strcmp(target->target.u.user.name, XT_STANDARD_TARGET) == 0)
		read_verdict(rule, table, target->verdict);
	else
		xtables_read_target(rule, target->target.u.user.name);
}

static void enter_builtin_chain(struct firewall_rule *chain, const struct table *table,
				size_t offset)
{
	static const char *const names[NF_INET_NUMHOOKS] = { "PREROUTING", "INPUT", "FORWARD",
							     "OUTPUT", "POSTROUTING" };

	for (unsigned int hook = 0; hook < NF_INET_NUMHOOKS; hook++) {
		if (!(table->info.valid_hooks & 1u << hook) ||
		    table->info.hook_entry[hook] != offset)
			continue;
		snprintf(chain->chain, sizeof(chain->chain), "%s", names[hook]);
		chain->hooked = hook == NF_INET_PRE_ROUTING || hook == NF_INET_FORWARD;
		chain->number = 0;
	}
}

/* The kernel checked every size and offset when it took the table. */
static int read_entries(struct firewall *firewall, const struct table *table)
{
	struct firewall_rule chain = { .match.family = table->family };
	int err = 0;

	snprintf(chain.table, sizeof(chain.table), "%s table %s", families[table->family].tool,
		 table->info.name);
	for (size_t at = 0; !err && at < table->info.size;) {
		const void *entry = table->entries + at;
		struct entry_offsets offsets;
		struct firewall_rule rule;

		enter_builtin_chain(&chain, table, at);
		chain.number++;
		rule = chain;
		offsets = table->family == FAMILY_V4 ? read_ipv4(&rule.match, entry)
						     : read_ipv6(&rule.match, entry);
		if (read_chain_name(chain.chain, table->entries + at + offsets.target)) {
			chain.hooked = false;
			chain.number = 0;
		} else {
			read_extensions(&rule, table, entry, offsets.target);
			err = firewall_add(firewall, &rule);
		}
		at += offsets.next;
	}
	return err;
}

/* -EAGAIN means that the table was replaced between the two requests. */
static int read_table(struct firewall *firewall, enum family family, const char *name)
{
	AUTO(close) int fd = socket(families[family].domain, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	AUTO(free) struct ipt_get_entries *block = NULL;
	struct table table = { .family = family };
	socklen_t size = sizeof(table.info);

	snprintf(table.info.name, sizeof(table.info.name), "%s", name);
	if (fd < 0 || getsockopt(fd, families[family].level, IPT_SO_GET_INFO, &table.info, &size))
		return -errno;
	size = sizeof(*block) + table.info.size;
	block = calloc(1, size);
	if (!block)
		return -ENOMEM;
	memcpy(block->name, table.info.name, sizeof(block->name));
	block->size = table.info.size;
	if (getsockopt(fd, families[family].level, IPT_SO_GET_ENTRIES, block, &size))
		return -errno;
	table.entries = (const char *)block->entrytable;
	return read_entries(firewall, &table);
}

/* Only the tables that exist are asked for, since asking for another would create it. */
static int read_family(struct firewall *firewall, enum family family)
{
	FILE *names = fopen(families[family].names, "re");
	char name[XT_TABLE_MAXNAMELEN];
	int err = 0;

	if (!names)
		return errno == ENOENT ? 0 : -errno;
	while (!err && fgets(name, sizeof(name), names)) {
		name[strcspn(name, "\n")] = '\0';
		err = -EAGAIN;
		for (int i = 0; err == -EAGAIN && i < READ_ATTEMPTS; i++)
			err = read_table(firewall, family, name);
	}
	fclose(names);
	return err;
}

int iptables_read(struct firewall *firewall)
{
	int err = read_family(firewall, FAMILY_V4);

	return err ? err : read_family(firewall, FAMILY_V6);
}
