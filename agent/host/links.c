/*
 * The links module: keeps the uplinks' tc programs on the host's other links, and those links in
 * weft_links. A link is in the table before it gets the programs and until it has lost them, so the
 * table also tells a new agent where an earlier one attached them.
 */
#include <errno.h>
#include <string.h>

#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

struct served_link {
	struct host_uplink link;
	bool attached;
	bool marked;
	int error;
};

struct links {
	struct agent *agent;
	struct served_link *items;
	size_t count;
	struct reconciler *reconciler;
	bool list_stale;
};

static struct served_link *find(const struct links *links, int ifindex)
{
	for (size_t i = 0; i < links->count; i++)
		if (links->items[i].link.ifindex == ifindex)
			return &links->items[i];
	return NULL;
}

/* Like netfilter's masquerade, this falls back on the node's address if the link has none. */
static int publish(struct agent *agent, const struct host_uplink *link)
{
	struct node_uplink wanted = host_link_value(link), held;

	for (enum family family = 0; family < FAMILY_COUNT; family++)
		if (addr_is_unset(&wanted.addr[family]))
			wanted.addr[family] = *host_addr(agent->host, family);
	if (table_get(agent->datapath, TABLE_LINKS, &wanted.ifindex, &held) == 0 &&
	    memcmp(&held, &wanted, sizeof(held)) == 0)
		return 0;
	return table_put(agent->datapath, TABLE_LINKS, &wanted.ifindex, &wanted);
}

static void check(struct agent *agent, struct served_link *item)
{
	int ifindex = item->link.ifindex;
	int err = publish(agent, &item->link);

	if (!err && !datapath_is_attached(agent->datapath, ATTACH_UPLINK, ifindex)) {
		err = datapath_attach(agent->datapath, ATTACH_UPLINK, ifindex);
		if (!err && item->attached)
			host_count_repair(agent->host, REPAIR_FILTER, item->link.name);
	}
	item->attached = !err;

	/* The next snapshot will find that the link has gone. */
	if (err == -ENODEV)
		err = 0;
	if (err && err != item->error)
		log_errno(err, "cannot attach programs to %s", item->link.name);
	item->error = err;
}

static int release_if_unwanted(const void *key, const void *value, void *context)
{
	const struct links *links = context;
	struct agent *agent = links->agent;
	int ifindex = *(const int *)key;

	if (find(links, ifindex))
		return 0;
	if (host_uses_link(agent->host, ifindex) || datapath_detach(ifindex) == 0)
		(void)table_delete(agent->datapath, TABLE_LINKS, key);
	return 0;
}

/* Takes the list of links from the host, and marks them all. */
static int update_list(struct links *links)
{
	const struct host_uplink *wanted;
	size_t count = host_other_links(links->agent->host, &wanted);
	struct served_link *items = calloc(count + 1, sizeof(*items));
	int err;

	if (!items)
		return fail_errno(-ENOMEM, "cannot list the host's links");
	for (size_t i = 0; i < count; i++) {
		const struct served_link *known = find(links, wanted[i].ifindex);

		if (known)
			items[i] = *known;
		items[i].link = wanted[i];
		items[i].marked = true;
	}
	free(links->items);
	links->items = items;
	links->count = count;
	links->list_stale = false;

	err = table_each(links->agent->datapath, TABLE_LINKS, release_if_unwanted, links);
	if (err)
		log_errno(err, "cannot read the table of links");
	return 0;
}

static int step(void *context, uint64_t deadline_ns)
{
	struct links *links = context;

	for (size_t i = 0; i < links->count; i++) {
		if (!links->items[i].marked)
			continue;
		links->items[i].marked = false;
		if (host_uses_link(links->agent->host, links->items[i].link.ifindex))
			check(links->agent, &links->items[i]);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	if (!links->list_stale)
		return RECONCILE_DONE;
	return update_list(links) ?: RECONCILE_MORE;
}

static void mark_all(void *context)
{
	struct links *links = context;

	links->list_stale = true;
	reconciler_mark(links->reconciler);
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	mark_all(context);
	return RECONCILE_DONE;
}

static void on_disturbed(int ifindex, void *context)
{
	struct links *links = context;
	struct served_link *item = find(links, ifindex);

	if (!item)
		return;
	item->marked = true;
	reconciler_mark(links->reconciler);
}

static int links_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "links", .step = step, .verify = verify };
	static const struct host_observer observer = { .changed = mark_all,
						       .link_disturbed = on_disturbed };
	struct links *links = agent->links = calloc(1, sizeof(*links));
	int err;

	if (!links || reconciler_new(&links->reconciler, agent, &ops, links))
		return -ENOMEM;
	links->agent = agent;
	err = update_list(links);
	if (err)
		return err;
	step(links, NO_DEADLINE);
	return host_observe(agent->host, &observer, links);
}

static void links_close(struct agent *agent)
{
	struct links *links = take(agent->links);

	if (links)
		free(links->items);
	free(links);
}

static void links_status(struct agent *agent, struct status *status)
{
	const struct links *links = agent->links;
	cJSON *names = cJSON_AddArrayToObject(status_fields(status), "attached");
	char summary[160] = "";

	for (size_t i = 0; i < links->count; i++) {
		const struct served_link *item = &links->items[i];

		if (item->error)
			status_problem(
				status,
				"Remove its ingress qdisc if that is not clsact, or list the "
				"interface in ignoredLinks.",
				"cannot attach programs to %s, so it has no NodePorts, "
				"hostPorts or masquerade: %s",
				item->link.name, strerror(-item->error));
		if (!item->attached)
			continue;
		cJSON_AddItemToArray(names, cJSON_CreateString(item->link.name));
		text_append(summary, sizeof(summary), "%s%s", *summary ? ", " : "",
			    item->link.name);
	}
	status_summary(status, "%s", *summary ? summary : "none but the uplinks");
}

const struct module links_module = {
	.name = "links",
	.open = links_open,
	.close = links_close,
	.status = links_status,
};
