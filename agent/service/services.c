/*
 * The Service module. Changes in the store and of the node's pods mark owners in the proxy, and a
 * reconciler updates those. Until the store has synced, the tables stay as the last agent left
 * them.
 */
#include "agent/service/services.h"

#include <errno.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/vfs.h>

#include "agent/cluster/cluster.h"
#include "agent/host/host.h"
#include "agent/service/internal.h"
#include "agent/service/listing.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define CONDITION "services"
#define INPUT_KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_SERVICE) | KUBE_BIT(KUBE_SLICE))

#define RETRY_MS 2000

static const struct config_key keys[] = {
	{ .name = "services.cgroupDir",
	  .type = CONFIG_STRING,
	  .fallback = "/sys/fs/cgroup",
	  .help = "The cgroup2 folder that holds the node's processes, whose sockets are to reach "
		  "Services. Empty leaves them to the uplink's program." },
	{ .name = "services.healthAddress",
	  .type = CONFIG_STRING,
	  .fallback = ":10256",
	  .help = "Where load balancers probe /healthz and /livez. Empty for nowhere." },
	{ .name = "services.nodePortRange",
	  .type = CONFIG_STRING,
	  .fallback = "30000-32767",
	  .help = "The API server's --service-node-port-range, which source NAT stays out of." },
	{},
};

bool services_lookup(const struct services *services, const struct ip_addr *addr, __be16 port,
		     __u8 proto, bool node_address, struct service_name *out)
{
	struct frontend_key key = { .addr = *addr, .port = port, .proto = proto };
	const struct claim *claim = proxy_active_claim(services->proxy, &key);

	if (!claim && node_address) {
		key.addr = addr_wildcard(addr_family(addr));
		claim = proxy_active_claim(services->proxy, &key);
	}
	if (!claim)
		claim = proxy_active_claim(services->proxy,
					   &(struct frontend_key){ .addr = *addr });
	if (!claim || claim->owner->key.endpoint)
		return false;

	*out = (struct service_name){ claim->owner->key.namespace, claim->owner->key.name,
				      claim->port_name ?: "" };
	return true;
}

static void note_update(struct services *services)
{
	services->health.updated = time(NULL);
	services->save_due = true;
	reconciler_mark(services->collector);
}

static int step(void *context, uint64_t deadline_ns)
{
	struct services *services = context;
	struct proxy *proxy = services->proxy;
	uint64_t start_ns = clock_ns(CLOCK_MONOTONIC);
	bool was_synced = proxy->synced, more;

	if ((proxy->synced && !proxy->marked) || !store_synced(services->agent->store, INPUT_KINDS))
		return RECONCILE_DONE;

	/* The first run ends by pruning, which would remove an adopted pod's host ports. */
	if (!endpoint_ports_are_known(services->agent->endpoints))
		return RECONCILE_DONE;

	do
		more = proxy_run(proxy, 1);
	while (more && !deadline_passed(deadline_ns));
	note_update(services);
	histogram_observe(&services->update_seconds,
			  (double)(clock_ns(CLOCK_MONOTONIC) - start_ns) / 1e9);

	if (proxy->synced && !was_synced) {
		services->serving = true;
		health_drop_restored(&services->health);
		agent_ready(services->agent, CONDITION);
	}
	if (proxy->synced && !more)
		health_bind(&services->health);
	return more ? RECONCILE_MORE : RECONCILE_DONE;
}

static int collect_sets(void *context, uint64_t deadline_ns)
{
	struct services *services = context;

	if (!service_tables_collect(services->tables, monotonic_ms(), deadline_ns))
		return RECONCILE_DONE;
	if (deadline_passed(deadline_ns))
		return RECONCILE_MORE;
	reconciler_mark(services->collector);
	return RECONCILE_DONE;
}

static void mark(void *context)
{
	struct services *services = context;

	reconciler_mark(services->reconciler);
}

static void on_retry(void *context)
{
	struct services *services = context;

	proxy_retry(services->proxy);
	mark(services);
}

/* After a trial the old agent resumes, and it may not be one that keeps the file up to date. */
static void save_health(struct services *services)
{
	if (services->save_due && services->proxy && services->proxy->synced &&
	    !services->agent->on_trial)
		services->save_due = health_save(&services->health);
}

static void on_health_timer(void *context)
{
	struct services *services = context;

	if (services->serving)
		services->save_due |= health_bind(&services->health);
	save_health(services);
}

static void services_repair_files(struct agent *agent)
{
	agent->services->save_due |= health_record_is_lost(&agent->services->health);
}

static void on_problem(const struct owner *owner, void *context)
{
	struct agent *agent = ((struct services *)context)->agent;
	const struct owner_key *key = &owner->key;
	const struct kube_object *object = store_get(
		agent->store, key->endpoint ? KUBE_POD : KUBE_SERVICE, key->namespace, key->name);

	if (!owner->problem) {
		if (!owner->gone)
			log_info("%s %s/%s is programmed again", owner_kind(owner), key->namespace,
				 key->name);
		return;
	}
	log_warn("%s %s/%s: %s", owner_kind(owner), key->namespace, key->name, owner->problem);
	cluster_event(agent->cluster, object, KUBE_WARNING,
		      key->endpoint ? "HostPortNotProgrammed" : "ServiceNotProgrammed",
		      "On node %s, %s", agent->node_name, owner->problem);
}

static void on_health_port(const struct owner *owner, uint16_t old_port, void *context)
{
	health_follow(&((struct services *)context)->health, owner, old_port);
}

static int follow_node(struct services *services)
{
	struct agent *agent = services->agent;
	const struct kube_node *object = store_node(agent->store, agent->node_name);
	struct service_node node = {
		.name = agent->node_name,
		.zone = object ? object->zone : "",
		.addr = { *host_addr(agent->host, FAMILY_V4), *host_addr(agent->host, FAMILY_V6) },
		.health_port = (uint16_t)health_address_port(services->health.address),
	};
	int error = proxy_set_node(services->proxy, &node);

	return error ? fail_errno(error, "cannot follow a change of this node") : 0;
}

static void on_host_changed(void *context)
{
	follow_node(context);
	mark(context);
}

static int attach_sockets(struct agent *agent)
{
	const char *dir = config_string(agent->config, "services.cgroupDir");
	int error;

	if (!dir[0]) {
		datapath_node(agent->datapath)->host_netns_cookie = 0;
		error = datapath_detach_sockets(agent->datapath);
		return error ? fail_errno(error, "cannot remove the host's Service hooks") : 0;
	}
	error = datapath_attach_sockets(agent->datapath, dir);
	return error ? fail_errno(error,
				  "cannot attach the host's Service hooks to %s "
				  "(services.cgroupDir must name a cgroup2 folder)",
				  dir)
		     : 0;
}

static void repair_hooks(struct agent *agent)
{
	unsigned int before = datapath_links_made(agent->datapath);

	if (!attach_sockets(agent) && datapath_links_made(agent->datapath) != before)
		host_count_repair(agent->host, REPAIR_FILTER,
				  config_string(agent->config, "services.cgroupDir"));
}

/* The uplinks' programs also serve the host's calls to its own addresses. */
static int attach_loopback(struct agent *agent)
{
	int error = datapath_attach(agent->datapath, ATTACH_UPLINK, LOOPBACK_IFINDEX);

	return error ? fail_errno(error, "cannot attach programs to lo") : 0;
}

static void repair_loopback(struct services *services)
{
	struct agent *agent = services->agent;

	if (datapath_is_attached(agent->datapath, ATTACH_UPLINK, LOOPBACK_IFINDEX))
		return;
	services->loopback_error = attach_loopback(agent);
	if (!services->loopback_error)
		host_count_repair(agent->host, REPAIR_FILTER, "lo");
}

static void report_repairs(struct services *services)
{
	struct agent *agent = services->agent;

	for (enum table table = 0; table < TABLE_COUNT; table++) {
		if (services->repaired & 1u << table)
			host_count_repair(agent->host, REPAIR_TABLE, table_name(table));
	}

	/* Connections may have chosen their backends from the damaged entries. */
	if (services->repaired)
		datapath_invalidate(agent->datapath);
	services->repaired = 0;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct services *services = context;
	int result;

	if (restart) {
		repair_loopback(services);
		repair_hooks(services->agent);
	}
	if (!services->proxy->synced)
		return RECONCILE_DONE;

	result = service_tables_verify(services->tables, restart, &services->repaired);
	while (result > 0 && !deadline_passed(deadline_ns))
		result = service_tables_verify(services->tables, false, &services->repaired);
	if (result <= 0)
		report_repairs(services);
	return result;
}

static void on_disturbed(int ifindex, void *context)
{
	struct services *services = context;

	if (ifindex == LOOPBACK_IFINDEX && !services->loopback_error)
		repair_loopback(services);
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct services *services = context;
	const struct kube_object *object = new ?: old;

	if (object->kind != KUBE_NODE) {
		proxy_mark(services->proxy, old);
		proxy_mark(services->proxy, new);
	} else if (!strcmp(object->name, services->agent->node_name)) {
		follow_node(services);
		services->save_due = true;
	}
}

static int add_endpoint(struct services *services, const struct endpoint *endpoint, bool now)
{
	int error = proxy_add_endpoint(services->proxy, endpoint, now);

	return error ? fail_errno(error, "cannot add the hostPorts of %s/%s",
				  endpoint->pod_namespace, endpoint->pod_name)
		     : 0;
}

/* hostPorts do not wait for a step, because they must work once the CNI ADD has been answered. */
static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	struct services *services = context;

	if (change == ENDPOINT_ADDED)
		add_endpoint(services, endpoint, true);
	else
		proxy_remove_endpoint(services->proxy, endpoint);
	if (endpoint->port_count) {
		note_update(services);
		mark(services);
	}
}

static int read_settings(const struct config *config, struct node_state *node)
{
	const char *address = config_string(config, "services.healthAddress");
	const char *text = config_string(config, "services.nodePortRange");
	AUTO(free) char *first = strdup(text);
	char *dash = first ? strchr(first, '-') : NULL;
	int64_t min, max;

	if (health_address_port(address) < 0)
		return fail(-EINVAL,
			    "services.healthAddress \"%s\": expected ADDRESS:PORT or :PORT",
			    address);
	if (dash)
		*dash = '\0';
	if (!dash || text_parse_int(first, 1, UINT16_MAX, &min) ||
	    text_parse_int(dash + 1, min, UINT16_MAX, &max))
		return fail(-EINVAL,
			    "services.nodePortRange \"%s\": expected FIRST-LAST, as in 30000-32767",
			    text);
	node->node_port_min = (uint16_t)min;
	node->node_port_max = (uint16_t)max;
	return 0;
}

static int services_check(struct agent *agent)
{
	const char *dir = config_string(agent->config, "services.cgroupDir");
	struct statfs info;

	if (dir[0] && (statfs(dir, &info) || info.f_type != CGROUP2_SUPER_MAGIC))
		return fail(-EINVAL, "services.cgroupDir: %s is not a cgroup2 folder", dir);
	return read_settings(agent->config, &(struct node_state){});
}

static int subscribe(struct services *services)
{
	static const struct host_observer host_observer = { .changed = on_host_changed,
							    .link_disturbed = on_disturbed };
	static const struct reconciler_ops ops = { "Services", .step = step, .verify = verify };
	static const struct reconciler_ops collector_ops = { "unused Service sets",
							     .delay_ms = SERVICE_SET_GRACE_MS,
							     .step = collect_sets };
	struct agent *agent = services->agent;
	struct store_subscriber subscriber = { INPUT_KINDS, on_change, mark, services };
	int error = reconciler_new(&services->reconciler, agent, &ops, services);

	if (!error)
		error = reconciler_new(&services->collector, agent, &collector_ops, services);
	if (error)
		return error;

	services->observer = (struct endpoint_observer){ on_endpoint, services, NULL };
	endpoint_subscribe(agent->endpoints, &services->observer);
	mark(services);

	error = store_subscribe(agent->store, &subscriber);
	if (!error)
		error = host_observe(agent->host, &host_observer, services);
	if (!error)
		error = agent_every(agent, RETRY_MS, on_retry, services);
	if (!error)
		error = agent_every(agent, HEALTH_RETRY_MS, on_health_timer, services);
	if (!error)
		error = api_route(agent->api, API_GET, "/v1/services", listing_handle,
				  services->proxy);
	return error;
}

static int services_open(struct agent *agent)
{
	const char *address = config_string(agent->config, "services.healthAddress");
	struct services *services = agent->services = calloc(1, sizeof(*services));
	const struct endpoint *endpoint = NULL;
	int error;

	if (!services)
		return fail_errno(-ENOMEM, "cannot start Services");
	services->agent = agent;
	services->health =
		(struct health){ .agent = agent, .address = address, .updated = time(NULL) };
	agent_not_ready(agent, CONDITION, "Services and EndpointSlices have not been read yet");

	error = read_settings(agent->config, datapath_node(agent->datapath));
	if (!error)
		error = attach_sockets(agent);
	if (error)
		return error;

	services->loopback_error = attach_loopback(agent);

	error = service_tables_open(&services->tables, agent->datapath);
	if (error)
		return fail_errno(error, "cannot read the Service tables");
	services->serving =
		table_count(agent->datapath, TABLE_FRONTENDS) || !datapath_is_live(agent->datapath);
	if (services->serving)
		health_restore(&services->health);

	error = proxy_new(&services->proxy, agent->store, services->tables,
			  &(struct proxy_hooks){ on_problem, on_health_port, services });
	if (!error)
		error = subscribe(services);
	if (error)
		return fail_errno(error, "cannot start Services");

	error = follow_node(services);
	while (!error && (endpoint = endpoint_next(agent->endpoints, endpoint)))
		error = add_endpoint(services, endpoint, false);

	/* The node has been forwarding all along, so load balancers' probes must not wait. */
	if (!error && services->serving)
		health_bind(&services->health);
	return error;
}

static void services_close(struct agent *agent)
{
	AUTO(free) struct services *services = take(agent->services);

	if (!services)
		return;
	store_unsubscribe(agent->store, services);
	if (services->observer.changed)
		endpoint_unsubscribe(agent->endpoints, &services->observer);
	save_health(services);
	health_clear(&services->health);
	proxy_free(services->proxy);
	service_tables_close(services->tables);
}

const struct module services_module = {
	.name = "services",
	.keys = keys,
	.check = services_check,
	.open = services_open,
	.repair_files = services_repair_files,
	.close = services_close,
	.status = services_status,
	.metrics = services_metrics,
};
