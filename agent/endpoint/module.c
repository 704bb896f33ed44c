/* The endpoint module: ties sandboxes to the plugin's requests, the host's links and the store. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "agent/endpoint/internal.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/kube/store/store.h"
#include "weft/cni.h"

/* Long enough that a rebooted node's pods mostly have new sandboxes before the first report. */
#define UNMANAGED_PERIOD_MS 30000

static struct sandbox *requested_sandbox(struct endpoints *endpoints, struct api_request *request)
{
	return sandbox_by_name(endpoints, json_string(api_body(request), "hostInterface", ""));
}

/* The plugin has deleted the link. One of that name that is still there is a newer sandbox's. */
static void handle_del(struct api_request *request, void *context)
{
	struct endpoints *endpoints = context;
	struct sandbox *sandbox = requested_sandbox(endpoints, request);
	struct link_info link;

	if (sandbox && wiring_get_link(endpoints, &sandbox->endpoint, &link) == -ENODEV)
		sandbox_remove(sandbox);
	api_reply(request, API_OK, cJSON_CreateObject());
}

static void handle_check(struct api_request *request, void *context)
{
	struct sandbox *sandbox = requested_sandbox(context, request);
	const char *mac = json_string(api_body(request), "mac", "");
	char why[WHY_SIZE];

	if (!sandbox)
		api_reply_error(request, API_NOT_FOUND, "the agent does not know this sandbox");
	else if (sandbox->state == SANDBOX_DISCONNECTED)
		api_reply_error(request, API_CONFLICT, "the sandbox's address is not this node's");
	else if (strcmp(mac, mac_text(sandbox->endpoint.value.mac)) != 0)
		api_reply_error(
			request, API_CONFLICT, "the MAC address of %s changed from %s to %s",
			sandbox->endpoint.interface, mac_text(sandbox->endpoint.value.mac), mac);
	else if (sandbox_verify(sandbox, why))
		api_reply_error(request, API_CONFLICT, "%s", why);
	else
		api_reply(request, API_OK, cJSON_CreateObject());
}

static void handle_status(struct api_request *request, void *context)
{
	struct applicant applicant = { .endpoints = context };
	const struct addr_judge judge = { pods_standing, &applicant };
	struct agent *agent = applicant.endpoints->agent;
	const char *why;

	if (ipam_probe(agent->ipam, &judge, &why))
		api_reply_error(request, API_UNAVAILABLE, "%s", why);
	else if (!agent_is_ready(agent))
		api_reply_error(request, API_UNAVAILABLE,
				"the agent is not ready: `weft status` says why");
	else
		api_reply(request, API_OK, cJSON_CreateObject());
}

/* The sandboxes come first, since removing one may free an address. At least one ADD follows. */
static int step(void *endpoints, uint64_t deadline_ns)
{
	bool more = sandboxes_step(endpoints, deadline_ns);

	more |= add_step(endpoints, deadline_ns);
	return more ? RECONCILE_MORE : RECONCILE_DONE;
}

static int verify_entries(struct endpoints *endpoints, uint64_t deadline_ns)
{
	struct agent *agent = endpoints->agent;
	int more;

	do
		more = table_scan(agent->datapath, TABLE_ENDPOINTS, &endpoints->cursor,
				  wiring_prune_entry, endpoints);
	while (more > 0 && !deadline_passed(deadline_ns));
	if (!more && endpoints->pruned_any)
		host_count_repair(agent->host, REPAIR_TABLE, table_name(TABLE_ENDPOINTS));
	return more;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct endpoints *endpoints = context;
	struct sandbox *sandbox, *next;
	char why[WHY_SIZE];

	if (restart) {
		DL_FOREACH(endpoints->sandboxes, sandbox)
			sandbox->unverified = true;
		endpoints->pruned_any = false;
		sandboxes_mark(endpoints, TASK_REVIEW);
	}
	DL_FOREACH_SAFE(endpoints->sandboxes, sandbox, next) {
		if (!sandbox->unverified)
			continue;
		sandbox->unverified = false;
		sandbox_verify(sandbox, why);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return verify_entries(endpoints, deadline_ns);
}

/* Something that ADDs or sandboxes may be waiting for has changed. */
static void mark_waiting(void *endpoints)
{
	sandboxes_mark(endpoints, TASK_REVIEW);
	add_mark_all(endpoints);
}

static void on_retry(evutil_socket_t fd, short what, void *endpoints)
{
	sandboxes_mark(endpoints, TASK_REVIEW);
}

static void on_readiness(struct agent *agent)
{
	mark_waiting(agent->endpoints);
}

static void on_pod_change(void *context, const struct kube_object *old,
			  const struct kube_object *new)
{
	struct endpoints *endpoints = context;
	const struct kube_pod *pod = kube_as_pod(new);

	if (!pod || (pod->node[0] && strcmp(pod->node, endpoints->agent->node_name) != 0))
		return;
	sandboxes_follow_pod(endpoints, pod);
	if (old && old->annotations.items != new->annotations.items)
		pods_warn(endpoints, pod);
}

static void on_host_changed(void *endpoints)
{
	sandboxes_mark(endpoints, TASK_RENEW_ROUTES);
}

static void on_link_event(int ifindex, void *endpoints)
{
	struct sandbox *sandbox = sandbox_by_ifindex(endpoints, ifindex);

	if (sandbox)
		sandbox_mark(sandbox, TASK_REPAIR);
}

static const struct host_observer host_observer = {
	.changed = on_host_changed,
	.link_gone = on_link_event,
	.link_disturbed = on_link_event,
};

static int listen_to_all(struct endpoints *endpoints)
{
	static const struct {
		enum api_method method;
		const char *path;
		void (*handle)(struct api_request *request, void *context);
	} routes[] = {
		{ API_POST, CNI_PATH_ADD, add_handle },
		{ API_POST, CNI_PATH_DEL, handle_del },
		{ API_POST, CNI_PATH_CHECK, handle_check },
		{ API_GET, CNI_PATH_STATUS, handle_status },
		{ API_GET, CNI_PATH_ENDPOINTS, report_handle_list },
	};
	const struct store_subscriber subscriber = {
		.kinds = KUBE_BIT(KUBE_POD),
		.on_change = on_pod_change,
		.context = endpoints,
	};
	struct agent *agent = endpoints->agent;
	int err = store_subscribe(agent->store, &subscriber);

	for (size_t i = 0; !err && i < ARRAY_SIZE(routes); i++)
		err = api_route(agent->api, routes[i].method, routes[i].path, routes[i].handle,
				endpoints);
	if (!err)
		err = host_observe(agent->host, &host_observer, endpoints);
	if (!err)
		err = agent_every(agent, UNMANAGED_PERIOD_MS, report_unmanaged, endpoints);
	return err;
}

static int endpoints_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "endpoints", .step = step, .verify = verify };
	struct endpoints *endpoints = calloc(1, sizeof(*endpoints));
	int err;

	if (!endpoints)
		return fail_errno(-ENOMEM, "cannot track endpoints");
	agent->endpoints = endpoints;
	endpoints->agent = agent;
	endpoints->ipam_listener =
		(struct listener){ .changed = mark_waiting, .context = endpoints };
	ipam_listen(agent->ipam, &endpoints->ipam_listener);
	snprintf(endpoints->record_dir, sizeof(endpoints->record_dir), "%s/endpoints",
		 agent->run_dir);

	endpoints->retry = evtimer_new(agent->base, on_retry, endpoints);
	err = endpoints->retry ? netlink_open(&endpoints->netlink, NETLINK_ROUTE) : -ENOMEM;
	if (!err)
		err = reconciler_new(&endpoints->reconciler, agent, &ops, endpoints);
	if (!err)
		err = listen_to_all(endpoints);
	return err ? fail_errno(err, "cannot track endpoints") : sandboxes_restore(endpoints);
}

/* A rebuilt sandbox gets its record from adopt_complete(). */
static void repair_records(struct agent *agent)
{
	const char *dir = agent->endpoints->record_dir;
	struct sandbox *sandbox;

	DL_FOREACH(agent->endpoints->sandboxes, sandbox) {
		const struct endpoint *endpoint = &sandbox->endpoint;

		if (!endpoint->rebuilt && !record_exists(dir, endpoint->host_interface) &&
		    !record_save(dir, endpoint, sandbox->state == SANDBOX_DISCONNECTED))
			host_count_repair(agent->host, REPAIR_FILE, endpoint->host_interface);
	}
}

/* The API has closed already, and so no ADD is pending. */
static void endpoints_close(struct agent *agent)
{
	struct endpoints *endpoints = take(agent->endpoints);
	struct sandbox *sandbox, *next;

	if (!endpoints)
		return;
	store_unsubscribe(agent->store, endpoints);
	DL_FOREACH_SAFE(endpoints->sandboxes, sandbox, next)
		sandbox_unregister(sandbox);
	timer_free(endpoints->retry);
	netlink_close(endpoints->netlink);
	free(endpoints);
}

const struct module endpoints_module = {
	.name = "endpoints",
	.open = endpoints_open,
	.readiness_changed = on_readiness,
	.repair_files = repair_records,
	.close = endpoints_close,
	.status = report_status,
	.metrics = report_metrics,
};
