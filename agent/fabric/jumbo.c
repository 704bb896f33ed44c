/*
 * The jumbo module, for an `mtu` above the uplink's. weft/jumbo.h describes the dataplane's part.
 *
 * An uplink is raised only once its programs hold other traffic to the former size, and this node
 * tells others that it takes jumbo frames only once it is raised. It is lowered only when they have
 * had time to hear otherwise.
 */
#include <errno.h>
#include <net/if_arp.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/core/reconciler.h"
#include "agent/fabric/jumbo_probes.h"
#include "agent/fabric/route_table.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "lib/policy/must.h"
#include "lib/base/timer.h"
#include "lib/http/metrics.h"
#include "lib/linux/raised_mtu.h"

/* An attempt may reset the NIC, so one that has failed is not soon repeated. */
#define RETRY_TICKS 300

struct jumbo {
	struct agent *agent;
	struct netlink *netlink;
	struct reconciler *reconciler;
	struct event *timer;
	struct jumbo_probes probes;
	struct route_table table;
	unsigned int ticks; /* since the Nodes were first known */
	unsigned int retry_ticks;
	bool stale;	 /* the store has changed */
	bool any_raised; /* as of the last tick */
	char link_problem[256];
	int port_error;
	size_t confirmed, willing, narrow; /* counts of peers */
	__be32 narrow_peer;
};

static uint32_t wanted_mtu(const struct jumbo *jumbo)
{
	uint32_t mtu = (uint32_t)config_int(jumbo->agent->config, "mtu");
	const struct host_uplink *uplinks;

	host_uplinks(jumbo->agent->host, &uplinks);
	return mtu > ORDINARY_MTU && mtu > uplinks[0].mtu ? mtu : 0;
}

/* Without a tunnel, a packet's destination is a pod, and only the Pod says which node has it. */
static bool lists_pods(const struct jumbo *jumbo)
{
	return jumbo->agent->ipam_mode == IPAM_VNET && !jumbo->agent->encrypts;
}

static bool raise_link(struct jumbo *jumbo, const struct link_info *link, uint32_t mtu)
{
	struct datapath *datapath = jumbo->agent->datapath;
	int err;

	if (jumbo->retry_ticks || !datapath_is_live(datapath) ||
	    !datapath_is_attached(datapath, ATTACH_UPLINK, link->ifindex))
		return false;
	err = link->type == ARPHRD_ETHER ? link_raise_mtu(jumbo->netlink, link, mtu) : -EOPNOTSUPP;
	if (!err) {
		log_info("set the MTU of %s to %u, from %u", link->name, mtu, link->mtu);
		return true;
	}
	snprintf(jumbo->link_problem, sizeof(jumbo->link_problem),
		 "%s refused an MTU of %u (%s), and stays at %u", link->name, mtu, strerror(-err),
		 link->mtu);
	cluster_warn(jumbo->agent->cluster, "MTURefused", "%s", jumbo->link_problem);
	jumbo->retry_ticks = RETRY_TICKS;
	return false;
}

struct link_pass {
	struct jumbo *jumbo;
	uint32_t mtu;
	bool all_raised;
};

/* Pods with VNet addresses may use any uplink. The tunnel uses the first. */
static bool carries_pods(const struct agent *agent, int ifindex)
{
	const struct host_uplink *uplinks;
	size_t count = host_uplinks(agent->host, &uplinks);

	for (size_t i = 0; i < (agent->ipam_mode == IPAM_VNET ? count : 1); i++)
		if (uplinks[i].ifindex == ifindex)
			return true;
	return false;
}

static void check_link(struct link_pass *pass, const struct link_info *link)
{
	struct jumbo *jumbo = pass->jumbo;
	uint32_t mtu = carries_pods(jumbo->agent, link->ifindex) ? pass->mtu : 0;
	bool may_lower = jumbo->ticks > jumbo_probes_patience(&jumbo->probes);
	bool raised = link_former_mtu(link);

	if (link->mtu < mtu || (mtu && raised && link->mtu > mtu && may_lower)) {
		if (raise_link(jumbo, link, mtu))
			raised = true;
		else
			pass->all_raised &= link->mtu > mtu;
	} else if (!mtu && raised && may_lower && !link_restore_mtu(jumbo->netlink, link)) {
		log_info("restored the MTU of %s to %u", link->name, link_former_mtu(link));
		raised = false;
	}
	jumbo->any_raised |= raised;
}

static void check_list(struct link_pass *pass, const struct host_uplink *links, size_t count)
{
	struct link_info link;

	for (size_t i = 0; i < count; i++)
		if (!link_get(pass->jumbo->netlink, links[i].ifindex, &link))
			check_link(pass, &link);
}

/* A link that is no uplink may have been raised while it was one. */
static void check_links(struct jumbo *jumbo)
{
	struct node_state *node = datapath_node(jumbo->agent->datapath);
	struct link_pass pass = { jumbo, wanted_mtu(jumbo), true };
	const struct host_uplink *links;
	size_t count = host_uplinks(jumbo->agent->host, &links);

	node->uplinks_raised |= pass.mtu != 0;
	jumbo->any_raised = false;
	check_list(&pass, links, count);
	count = host_other_links(jumbo->agent->host, &links);
	check_list(&pass, links, count);
	node->uplinks_raised = pass.mtu || jumbo->any_raised;
	jumbo->probes.mtu = pass.all_raised ? pass.mtu : 0;
	if (pass.all_raised)
		jumbo->link_problem[0] = '\0';
}

static bool is_refused(const struct jumbo *jumbo)
{
	return jumbo->narrow && !jumbo->confirmed;
}

static void count_peers(struct jumbo *jumbo)
{
	const struct jumbo_probes *probes = &jumbo->probes;
	bool was_narrow = jumbo->narrow;

	jumbo->confirmed = jumbo->willing = jumbo->narrow = 0;
	for (size_t i = 0; probes->mtu && i < probes->peers.count; i++) {
		const struct jumbo_peer *peer = &probes->peers.items[i];

		jumbo->confirmed += peer->confirmed;
		jumbo->willing += peer->willing;
		if (jumbo_peer_is_narrow(probes, peer) && !jumbo->narrow++)
			jumbo->narrow_peer = peer->addr;
	}
	if (jumbo->narrow && !was_narrow)
		cluster_warn(jumbo->agent->cluster, "MTURefused",
			     "the network does not carry packets of %u bytes to %zu of %zu nodes",
			     probes->mtu, jumbo->narrow, probes->peers.count);
}

static bool add_addr(struct route_list *list, const struct ip_addr *addr)
{
	return addr_is_unset(addr) || array_push(list->entries, list->count,
						 { prefix_of_addr(addr), { .kind = ROUTE_NODE } });
}

/* The store names one holder for each address, so none is listed twice. */
static bool add_node(const struct jumbo *jumbo, const struct kube_node *node,
		     struct route_list *list)
{
	const struct store *store = jumbo->agent->store;
	const struct kube_pod *pod =
		lists_pods(jumbo) ? store_first_pod_on(store, node->meta.name) : NULL;
	bool ok = true;

	for (enum family family = 0; family < FAMILY_COUNT; family++)
		if (store_node_by_addr(store, &node->internal_ip[family]) == node)
			ok &= add_addr(list, &node->internal_ip[family]);
	for (; pod; pod = store_next_pod_on(pod))
		for (enum family family = 0; family < FAMILY_COUNT; family++)
			if (store_pod_by_addr(store, &pod->ip[family]) == pod &&
			    !store_node_by_addr(store, &pod->ip[family]))
				ok &= add_addr(list, &pod->ip[family]);
	return ok;
}

static int plan(struct jumbo *jumbo)
{
	const struct jumbo_probes *probes = &jumbo->probes;
	struct route_list list = {};

	for (size_t i = 0; probes->mtu && i < probes->peers.count; i++) {
		struct ip_addr addr = addr_from_v4(probes->peers.items[i].addr);
		const struct kube_node *node = store_node_by_addr(jumbo->agent->store, &addr);

		if (node && probes->peers.items[i].confirmed && !add_node(jumbo, node, &list)) {
			route_list_clear(&list);
			return -ENOMEM;
		}
	}
	route_list_sort(&list);
	reconciler_mark(jumbo->reconciler);
	return route_table_set(&jumbo->table, &list);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	struct jumbo *jumbo = context;
	struct jumbo_probes *probes = &jumbo->probes;
	const struct store *store = jumbo->agent->store;
	bool synced = store_synced(store, KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_POD));
	uint32_t before = probes->mtu;

	jumbo->retry_ticks -= jumbo->retry_ticks > 0;
	jumbo->ticks += synced;
	check_links(jumbo);
	probes->changed |= probes->mtu != before;
	if (synced && jumbo->stale && !jumbo_probes_follow(probes, &jumbo->table.wanted)) {
		jumbo->stale = false;
		probes->changed = true;
	}
	if (probes->changed && synced && !jumbo->table.writing &&
	    !store_awaits_pods(store, POD_NEED_JUMBO))
		probes->changed = plan(jumbo) != 0;
	count_peers(jumbo);
	host_set_jumbo_mtu(jumbo->agent->host, is_refused(jumbo) ? 0 : probes->mtu);

	if (!wanted_mtu(jumbo) && !jumbo->any_raised) {
		jumbo_probes_close(probes);
		return;
	}
	jumbo->port_error = jumbo_probes_open(probes);
	jumbo_probes_tick(probes);
	timer_arm(jumbo->timer, JUMBO_TICK_MS);
}

static int step(void *context, uint64_t deadline_ns)
{
	struct jumbo *jumbo = context;
	int result = route_table_write(&jumbo->table, deadline_ns);

	return result < 0 ? fail_errno(result, "cannot write weft_jumbo") : result;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct jumbo *jumbo = context;
	size_t damaged = 0;
	int result = route_table_verify(&jumbo->table, restart, deadline_ns, &damaged);

	if (damaged) {
		host_count_repair(jumbo->agent->host, REPAIR_TABLE, "weft_jumbo");
		reconciler_mark(jumbo->reconciler);
	}
	return result;
}

static void on_store(void *context)
{
	struct jumbo *jumbo = context;

	jumbo->stale = true;
}

/* The setting starts to matter when someone lowers an uplink that was large enough. */
static void on_host_changed(void *context)
{
	struct jumbo *jumbo = context;

	if (wanted_mtu(jumbo) && !evtimer_pending(jumbo->timer, NULL)) {
		jumbo->stale = true;
		timer_arm(jumbo->timer, JUMBO_TICK_MS);
	}
}

/* What an earlier agent confirmed stands, unless it was for another size. */
static int inherit_table(struct jumbo *jumbo)
{
	struct datapath *datapath = jumbo->agent->datapath;
	int err = route_table_load(&jumbo->table, datapath, TABLE_JUMBO);

	if (err || (wanted_mtu(jumbo) && datapath_node(datapath)->jumbo_mtu == wanted_mtu(jumbo)))
		return err;
	err = route_table_set(&jumbo->table, &(struct route_list){});
	return err ? err : route_table_write(&jumbo->table, NO_DEADLINE);
}

static int jumbo_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "jumbo", .step = step, .verify = verify };
	static const struct host_observer observer = { .changed = on_host_changed };
	struct jumbo *jumbo = agent->jumbo = calloc(1, sizeof(*jumbo));
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE), NULL, on_store, jumbo };
	int err;

	if (!jumbo || reconciler_new(&jumbo->reconciler, agent, &ops, jumbo))
		return -ENOMEM;
	jumbo->agent = jumbo->probes.agent = agent;
	jumbo->stale = true;
	jumbo->timer = must(evtimer_new(agent->base, on_tick, jumbo));
	err = netlink_open(&jumbo->netlink, NETLINK_ROUTE);
	if (!err)
		err = inherit_table(jumbo);
	if (err)
		return fail_errno(err, "cannot take over weft_jumbo");
	if (wanted_mtu(jumbo) && lists_pods(jumbo)) {
		subscriber.kinds |= KUBE_BIT(KUBE_POD);
		store_need_all_pods(agent->store, POD_NEED_JUMBO, true);
	}

	/* The first pods must get the final MTU. */
	on_tick(-1, 0, jumbo);
	err = store_subscribe(agent->store, &subscriber);
	return err ? err : host_observe(agent->host, &observer, jumbo);
}

static void jumbo_close(struct agent *agent)
{
	struct jumbo *jumbo = take(agent->jumbo);

	if (!jumbo)
		return;
	store_unsubscribe(agent->store, jumbo);
	timer_free(jumbo->timer);
	jumbo_probes_close(&jumbo->probes);
	route_table_clear(&jumbo->table);
	netlink_close(jumbo->netlink);
	free(jumbo);
}

static void report_problems(const struct jumbo *jumbo, struct status *status)
{
	const struct jumbo_probes *probes = &jumbo->probes;
	struct ip_addr narrow = addr_from_v4(jumbo->narrow_peer);

	if (jumbo->link_problem[0])
		status_problem(status, "Lower the mtu key, or set xdp to off.", "%s",
			       jumbo->link_problem);
	else if (jumbo->port_error)
		status_problem(status, "Stop whatever holds the port.",
			       "cannot probe other nodes from UDP port %d: %s", JUMBO_PROBE_PORT,
			       strerror(-jumbo->port_error));
	else if (jumbo->narrow)
		status_problem(
			status, "Set the mtu key to what the network between nodes carries.",
			"the network does not carry packets of %u bytes to %zu of %zu nodes, "
			"such as %s, which get packets of the ordinary size",
			probes->mtu, jumbo->narrow, probes->peers.count, addr_text(&narrow));
	else if (probes->mtu && probes->peers.count && !jumbo->willing &&
		 jumbo->ticks > jumbo_probes_patience(probes))
		status_problem(
			status, "Give every node the same mtu, and open the port between them.",
			"no other node says on UDP port %d that it takes packets of %u bytes",
			JUMBO_PROBE_PORT, probes->mtu);
}

static void jumbo_status(struct agent *agent, struct status *status)
{
	const struct jumbo *jumbo = agent->jumbo;
	uint32_t mtu = wanted_mtu(jumbo);

	cJSON_AddNumberToObject(status_fields(status), "mtu", mtu);
	cJSON_AddNumberToObject(status_fields(status), "confirmedNodes", (double)jumbo->confirmed);
	if (!mtu) {
		status_summary(status, jumbo->any_raised ? "turning off" : "off");
		return;
	}
	status_summary(status, "%u bytes to %zu of %zu other nodes", mtu, jumbo->confirmed,
		       jumbo->probes.peers.count);
	report_problems(jumbo, status);
}

static void jumbo_metrics(struct agent *agent, struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_jumbo_nodes", "Other nodes that are sent jumbo frames.",
		      (double)agent->jumbo->confirmed);
}

const struct module jumbo_module = {
	.name = "jumbo",
	.open = jumbo_open,
	.close = jumbo_close,
	.status = jumbo_status,
	.metrics = jumbo_metrics,
};
