/*
 * Names other software's netfilter rules that pods' traffic skips: those that redirect it, and
 * those that drop it by its destination.
 */
#include "tools/node/doctor/firewall.h"

#include <arpa/inet.h>
#include <string.h>

#include "lib/azure/imds.h"
#include "lib/linux/netlink.h"
#include "lib/linux/via_host.h"
#include "tools/node/doctor/doctor.h"

#define CHECK "netfilter"
#define JUMPS_MAX 16 /* as deep as nftables allows */
#define STEPS_MAX 100000
#define FINDINGS_MAX 20
#define RANGES_MAX 256

struct ranges {
	struct ip_prefix items[RANGES_MAX];
	size_t count;
};

struct walk {
	struct firewall *firewall;
	struct netlink *netlink;
	cJSON *findings;
	struct ranges pods, via_host;
	size_t steps, reported;
};

static void read_ranges(struct ranges *out, const cJSON *list)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, list)
		if (out->count < RANGES_MAX && cJSON_IsString(item) &&
		    prefix_parse(item->valuestring, &out->items[out->count]) == 0)
			out->count++;
}

/* Intersects two prefixes. Returns false if no address is in both. */
static bool narrow(struct ip_prefix *prefix, const struct ip_prefix *by)
{
	if (prefix->bits && by->bits && !prefix_overlaps(prefix, by))
		return false;
	if (by->bits > prefix->bits)
		*prefix = *by;
	return true;
}

/* Adds a rule's conditions to those of the jumps before it. False if no pod's packet meets all. */
static bool combine(struct rule_match *match, const struct rule_match *more)
{
	if (more->local_only || more->other_link)
		return false;
	if (match->family == FAMILY_COUNT)
		match->family = more->family;
	match->destination_in_set |= more->destination_in_set;
	return (more->family == FAMILY_COUNT || more->family == match->family) &&
	       narrow(&match->source, &more->source) &&
	       narrow(&match->destination, &more->destination);
}

/* Pods reach the host's own addresses, and its bridges, through its stack. */
static bool host_delivers(const struct walk *walk, const struct ip_prefix *destination)
{
	struct route_info route;
	struct link_info link;

	if (addr_is_loopback(&destination->addr))
		return true;
	if (!destination->bits || route_lookup(walk->netlink, &destination->addr, &route))
		return false;
	if (route.type == RTN_LOCAL)
		return destination->bits == ADDR_BITS;
	return link_get(walk->netlink, route.ifindex, &link) == 0 &&
	       strcmp(link.kind, "bridge") == 0;
}

static bool pods_skip(const struct walk *walk, const struct rule_match *match)
{
	for (size_t i = 0; i < walk->pods.count; i++) {
		const struct ip_prefix *pods = &walk->pods.items[i];
		struct ip_addr any = addr_wildcard(prefix_family(pods));
		struct ip_prefix destination = prefix_make(&any, 0);

		if ((match->family != FAMILY_COUNT && match->family != prefix_family(pods)) ||
		    (match->source.bits && !prefix_overlaps(&match->source, pods)) ||
		    (match->destination.bits &&
		     !prefix_overlaps(&match->destination, &destination)))
			continue;
		if (match->destination.bits)
			destination = match->destination;
		if (prefix_covers(pods, &destination) ||
		    !route_goes_via_host(&destination, walk->via_host.items, walk->via_host.count))
			return !host_delivers(walk, &match->destination);
	}
	return false;
}

/* A drop of every destination only protects the host, and Weft blocks the wireserver itself. */
static bool drop_matters(const struct rule_match *match)
{
	struct ip_addr wireserver = addr_from_v4(htonl(WIRESERVER_ADDRESS));
	struct ip_prefix only_wireserver = prefix_of_addr(&wireserver);

	return match->destination.bits && !prefix_equal(&match->destination, &only_wireserver);
}

static void report(struct walk *walk, struct firewall_rule *rule, const struct rule_match *match)
{
	const char *verb = rule->action == ACTION_DROP ? "drops" : "redirects";

	rule->reported = true;
	if (walk->reported++ >= FINDINGS_MAX)
		return;
	if (match->destination_in_set && !match->destination.bits)
		finding_skipped(
			walk->findings, CHECK,
			"%s, chain %s, rule %u %s a set of addresses: pods skip it for those "
			"that are neither link-local nor in viaHost",
			rule->table, rule->chain, rule->number, verb);
	else
		finding_failed(
			walk->findings, CHECK,
			"If it is meant for pods, add its destination to viaHost, which takes "
			"ranges outside the cluster. If not, limit it to a source or a link.",
			"pods' traffic skips %s, chain %s, rule %u, which %s traffic to %s",
			rule->table, rule->chain, rule->number, verb,
			match->destination.bits ? prefix_text(&match->destination) : "any address");
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited. */
static void follow_rule(struct walk *walk, struct firewall_rule *rule, struct rule_match match,
			unsigned int depth)
{
	if (depth > JUMPS_MAX || walk->steps++ >= STEPS_MAX || rule->reported ||
	    !combine(&match, &rule->match))
		return;
	if (rule->action != ACTION_JUMP) {
		if ((rule->action == ACTION_REDIRECT || drop_matters(&match)) &&
		    pods_skip(walk, &match))
			report(walk, rule, &match);
		return;
	}
	for (size_t i = 0; i < walk->firewall->count; i++) {
		struct firewall_rule *next = &walk->firewall->rules[i];

		if (strcmp(next->chain, rule->jump) == 0 && strcmp(next->table, rule->table) == 0)
			follow_rule(walk, next, match, depth + 1);
	}
}

static bool was_read(cJSON *findings, const char *what, int err)
{
	if (err)
		finding_skipped(findings, CHECK, "cannot read %s: %s", what, strerror(-err));
	return !err;
}

void check_firewall(cJSON *findings, const cJSON *config)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	struct firewall firewall = {};
	struct walk walk = { .firewall = &firewall, .findings = findings };
	bool complete;

	if (!was_read(findings, "the routes", netlink_open(&netlink, NETLINK_ROUTE)))
		return;
	walk.netlink = netlink;
	read_ranges(&walk.pods, json_get(config, "podCIDRs"));
	read_ranges(&walk.via_host, json_get(config, "viaHost"));
	complete = was_read(findings, "iptables-legacy", iptables_read(&firewall));
	complete &= was_read(findings, "nftables", nftables_read(&firewall));

	for (size_t i = 0; i < firewall.count; i++)
		if (firewall.rules[i].hooked)
			follow_rule(&walk, &firewall.rules[i],
				    (struct rule_match){ .family = FAMILY_COUNT }, 0);
	if (walk.reported > FINDINGS_MAX)
		finding_skipped(findings, CHECK, "%zu more such rules are not listed",
				walk.reported - FINDINGS_MAX);
	if (walk.steps > STEPS_MAX)
		finding_skipped(findings, CHECK, "the host has too many rules to follow them all");
	else if (complete && !walk.reported)
		finding_ok(findings, CHECK, "pods' traffic skips no rule that would redirect it");
	free(firewall.rules);
}
