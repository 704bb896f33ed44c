/* The ipam module: hands out addresses from what its source supplies, and reports on both. */
#include "agent/ipam/ipam.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/core/api.h"
#include "agent/ipam/freed.h"
#include "agent/ipam/source.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/http/metrics.h"

#define SAVE_PERIOD_MS 1000

static const char starting[] = "waiting for the cluster's Nodes, Leases and Pods";

static const struct ipam_source *const sources[] = {
	[IPAM_OVERLAY] = &overlay_source,
	[IPAM_VNET] = &vnet_source,
};

struct ipam {
	struct agent *agent;
	struct pool *pool;
	const struct ipam_source *source;
	void *source_state;
	struct supply supply;
	struct listener *listeners;
	char freed_path[PATH_MAX];
	bool unsaved;
	char why[2 * SUPPLY_TEXT_SIZE];
};

struct usage {
	size_t blocks;
	size_t capacity;
	size_t used;
};

static struct usage usage_of(const struct ipam *ipam, enum family family)
{
	struct usage usage = {};

	for (size_t i = 0; i < ipam->supply.blocks.count; i++) {
		const struct ip_prefix *block = &ipam->supply.blocks.items[i];

		if (prefix_family(block) != family)
			continue;
		usage.blocks++;
		usage.capacity += pool_block_capacity(block);
		usage.used += pool_count_used(ipam->pool, block);
	}
	return usage;
}

/* Sets ipam->why for a family that has no address to give, and returns -EAGAIN if one is coming. */
static int explain_shortage(struct ipam *ipam, enum family family)
{
	const char *problem = ipam->supply.family[family].problem.text;
	bool can_grow = ipam->supply.family[family].can_grow;
	struct usage usage = usage_of(ipam, family);

	if (!usage.blocks)
		snprintf(ipam->why, sizeof(ipam->why), "this node has no %s %s: %s",
			 family_name(family), ipam->source->unit,
			 problem[0] ? problem : ipam->source->awaited);
	else
		snprintf(
			ipam->why, sizeof(ipam->why),
			"the address pool is full: none of this node's %zu %s addresses is free%s%s",
			usage.capacity, family_name(family), problem[0] ? ", and " : "", problem);
	if (can_grow)
		return -EAGAIN;
	return usage.blocks ? -ENOSPC : -EADDRNOTAVAIL;
}

/* On a shortage, *lacking is the family that ran out, or FAMILY_COUNT before any is known. */
static int choose(struct ipam *ipam, const struct addr_judge *judge, struct pod_addrs *out,
		  enum family *lacking)
{
	*lacking = FAMILY_COUNT;
	if (!ipam->supply.origin) {
		snprintf(ipam->why, sizeof(ipam->why), "%s", starting);
		return -EAGAIN;
	}
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (ipam->supply.family[family].served &&
		    pool_choose(ipam->pool, family, judge, &out->addr[family])) {
			*lacking = family;
			return explain_shortage(ipam, family);
		}
	}
	return 0;
}

int ipam_allocate(struct ipam *ipam, const struct addr_judge *judge, struct pod_addrs *out,
		  const char **why)
{
	struct pod_addrs addrs = {};
	enum family lacking;
	int err = choose(ipam, judge, &addrs, &lacking);

	*why = ipam->why;
	if (lacking != FAMILY_COUNT && usage_of(ipam, lacking).blocks)
		ipam->source->want(ipam->source_state, lacking, true);
	if (err)
		return err;

	err = ipam_restore(ipam, &addrs);
	if (err) {
		*why = strerror(-err);
		return err;
	}
	*out = addrs;
	return 0;
}

int ipam_probe(struct ipam *ipam, const struct addr_judge *judge, const char **why)
{
	struct pod_addrs addrs = {};
	enum family lacking;
	int err = choose(ipam, judge, &addrs, &lacking);

	*why = ipam->why;
	if (err == -EAGAIN && lacking != FAMILY_COUNT && usage_of(ipam, lacking).blocks &&
	    !ipam->supply.family[lacking].problem.reason)
		return 0;
	return err;
}

int ipam_restore(struct ipam *ipam, const struct pod_addrs *addrs)
{
	struct pod_addrs taken = {};

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		const struct ip_addr *addr = &addrs->addr[family];
		int err = addr_is_unset(addr) ? 0 : pool_take(ipam->pool, addr);

		if (err) {
			ipam_release(ipam, &taken);
			return err;
		}
		taken.addr[family] = *addr;
	}
	ipam->unsaved = true;
	return 0;
}

void ipam_release(struct ipam *ipam, const struct pod_addrs *addrs)
{
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (addr_is_unset(&addrs->addr[family]))
			continue;
		pool_release(ipam->pool, &addrs->addr[family]);
		ipam->source->want(ipam->source_state, family, false);
		ipam->unsaved = true;
	}
}

bool ipam_was_freed(const struct ipam *ipam, const struct ip_addr *addr)
{
	return pool_was_freed(ipam->pool, addr);
}

bool ipam_is_lost(const struct ipam *ipam, const struct ip_addr *addr)
{
	for (size_t i = 0; i < ipam->supply.lost.count; i++) {
		if (prefix_contains(&ipam->supply.lost.items[i], addr))
			return true;
	}
	return false;
}

void ipam_listen(struct ipam *ipam, struct listener *listener)
{
	listeners_add(&ipam->listeners, listener);
}

static void update_readiness(struct ipam *ipam)
{
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (ipam->supply.family[family].served && !usage_of(ipam, family).blocks) {
			explain_shortage(ipam, family);
			agent_not_ready(ipam->agent, "ipam", "%s", ipam->why);
			return;
		}
	}
	agent_ready(ipam->agent, "ipam");
}

static void publish(struct ipam *ipam, const struct supply *supply)
{
	if (pool_set_blocks(ipam->pool, supply->blocks.items,
			    supply->blocks.count - supply->withdrawn_count)) {
		agent_stop(ipam->agent, fail_errno(-ENOMEM, "cannot update the address pool"));
		return;
	}
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		const struct supply_problem *problem = &supply->family[family].problem;

		if (!problem->reason ||
		    !strcmp(problem->text, ipam->supply.family[family].problem.text))
			continue;
		log_warn("%s addresses: %s", family_name(family), problem->text);
		cluster_event(ipam->agent->cluster, NULL, KUBE_WARNING, problem->reason, "%s",
			      problem->text);
	}
	ipam->supply = *supply;
	update_readiness(ipam);
	listeners_notify(ipam->listeners);
}

static void save(void *context)
{
	struct ipam *ipam = context;

	/* Without the file, a restart only forgets which addresses to reuse last. */
	if (ipam->unsaved && !freed_save(ipam->pool, ipam->freed_path))
		ipam->unsaved = false;
}

static void describe(const struct ipam *ipam, cJSON *json)
{
	cJSON *blocks;

	cJSON_AddStringToObject(json, "mode", config_string(ipam->agent->config, "ipam"));
	cJSON_AddStringToObject(json, "source", ipam->supply.origin ? ipam->supply.origin : "");
	blocks = cJSON_AddArrayToObject(json, "blocks");
	for (size_t i = 0; blocks && i < ipam->supply.blocks.count; i++) {
		const struct ip_prefix *block = &ipam->supply.blocks.items[i];
		cJSON *item = cJSON_CreateObject();

		cJSON_AddItemToArray(blocks, item);
		cJSON_AddStringToObject(item, "cidr", prefix_text(block));
		cJSON_AddStringToObject(item, "family", family_name(prefix_family(block)));
		cJSON_AddNumberToObject(item, "capacity", pool_block_capacity(block));
		cJSON_AddNumberToObject(item, "used", pool_count_used(ipam->pool, block));
	}
}

static void handle_get(struct api_request *request, void *context)
{
	const struct ipam *ipam = context;
	cJSON *json = cJSON_CreateObject();
	const struct ip_addr *addr = NULL;
	cJSON *list;

	describe(ipam, json);
	list = cJSON_AddArrayToObject(json, "allocated");
	while (list && (addr = pool_next_used(ipam->pool, addr)))
		cJSON_AddItemToArray(list, cJSON_CreateString(addr_text(addr)));
	list = cJSON_AddArrayToObject(json, "problems");
	for (enum family family = 0; list && family < FAMILY_COUNT; family++) {
		if (ipam->supply.family[family].problem.reason)
			cJSON_AddItemToArray(
				list, cJSON_CreateString(ipam->supply.family[family].problem.text));
	}
	api_reply(request, API_OK, json);
}

static void ipam_status(struct agent *agent, struct status *status)
{
	struct ipam *ipam = agent->ipam;
	char summary[128] = "";

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		const struct supply_problem *problem = &ipam->supply.family[family].problem;
		struct usage usage = usage_of(ipam, family);

		if (!ipam->supply.family[family].served)
			continue;
		text_append(summary, sizeof(summary), "%s%zu of %zu %s", *summary ? ", " : "",
			    usage.used, usage.capacity, family_name(family));
		if (problem->reason)
			status_problem(status, problem->remedy, "%s", problem->text);
		else if (usage.used >= usage.capacity && !ipam->supply.family[family].can_grow)
			status_problem(status, ipam->source->remedy_when_full,
				       "all %zu %s addresses are in use", usage.capacity,
				       family_name(family));
	}
	if (summary[0])
		status_summary(status, "%s addresses in use", summary);
	else
		status_summary(status, "%s", starting);
	describe(ipam, status_fields(status));
}

static void write_gauge(struct metrics *metrics, const char *name, const char *help, size_t v4,
			size_t v6)
{
	metrics_family(metrics, name, METRIC_GAUGE, help);
	metrics_sample(metrics, LABELS("family", family_name(FAMILY_V4)), v4);
	metrics_sample(metrics, LABELS("family", family_name(FAMILY_V6)), v6);
}

static void ipam_metrics(struct agent *agent, struct metrics *metrics)
{
	struct usage v4 = usage_of(agent->ipam, FAMILY_V4);
	struct usage v6 = usage_of(agent->ipam, FAMILY_V6);

	write_gauge(metrics, "weft_ipam_blocks", "Address blocks that this node holds.", v4.blocks,
		    v6.blocks);
	write_gauge(metrics, "weft_ipam_addresses", "Pod addresses in this node's blocks.",
		    v4.capacity, v6.capacity);
	write_gauge(metrics, "weft_ipam_addresses_used", "Pod addresses that a sandbox holds.",
		    v4.used, v6.used);
}

static int ipam_check(struct agent *agent)
{
	const struct ipam_source *source = sources[agent->ipam_mode];

	return source->check ? source->check(agent->config) : 0;
}

static void ipam_repair_files(struct agent *agent)
{
	agent->ipam->unsaved |= access(agent->ipam->freed_path, F_OK) != 0;
}

static int ipam_open(struct agent *agent)
{
	struct ipam *ipam = calloc(1, sizeof(*ipam));
	int err;

	agent->ipam = ipam;
	if (!ipam || pool_new(&ipam->pool))
		return fail_errno(-ENOMEM, "cannot make the address pool");
	agent_not_ready(agent, "ipam", "%s", starting);
	ipam->agent = agent;
	ipam->source = sources[agent->ipam_mode];

	snprintf(ipam->freed_path, sizeof(ipam->freed_path), "%s/ipam.json", agent->run_dir);
	err = freed_load(ipam->pool, ipam->freed_path);
	if (err && err != -ENOENT)
		log_warn("ignoring %s: %s", ipam->freed_path, strerror(-err));

	err = ipam->source->open(&ipam->source_state, agent, ipam->pool, publish);
	if (!err)
		err = api_route(agent->api, API_GET, "/v1/ipam", handle_get, ipam);
	return err ? err : agent_every(agent, SAVE_PERIOD_MS, save, ipam);
}

static void ipam_close(struct agent *agent)
{
	struct ipam *ipam = take(agent->ipam);

	if (!ipam)
		return;
	if (ipam->source_state)
		ipam->source->close(ipam->source_state);
	save(ipam);
	pool_free(ipam->pool);
	free(ipam);
}

static const struct config_key keys[] = {
	{ .name = "blockSize.ipv4",
	  .type = CONFIG_INT,
	  .fallback = "24",
	  .min = 16,
	  .max = 30,
	  .cluster_wide = true,
	  .help = "The prefix length of the IPv4 blocks that nodes claim. It must be the same on "
		  "every node, for the life of the cluster." },
	{ .name = "blockSize.ipv6",
	  .type = CONFIG_INT,
	  .fallback = "120",
	  .min = 64,
	  .max = 126,
	  .cluster_wide = true,
	  .help = "The prefix length of the IPv6 blocks that nodes claim. It must be the same on "
		  "every node, for the life of the cluster." },
	{},
};

const struct module ipam_module = {
	.name = "ipam",
	.keys = keys,
	.check = ipam_check,
	.open = ipam_open,
	.repair_files = ipam_repair_files,
	.close = ipam_close,
	.status = ipam_status,
	.metrics = ipam_metrics,
};
