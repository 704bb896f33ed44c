#include "agent/service/health.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <utlist.h>

#include "agent/cluster/cluster.h"
#include "agent/endpoint/endpoint.h"
#include "lib/base/addr.h"
#include "lib/base/file.h"
#include "lib/base/intern.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/linux/health_record.h"

/* kube-proxy acts on a new Service within a second, and complains if its port is taken. */
#define KUBE_PROXY_HEAD_START_MS 3000

/* A port often stays taken for a moment, as when it passes from one Service to another. */
#define REPORT_AFTER_MS 2000

int health_address_port(const char *address)
{
	const char *colon = strrchr(address, ':');
	size_t bracket = address[0] == '[';
	char host[ADDR_TEXT_SIZE + 1];
	struct ip_addr addr;
	int64_t port;

	if (!address[0])
		return 0;
	if (!colon || text_parse_int(colon + 1, 1, UINT16_MAX, &port))
		return -EINVAL;
	if (colon == address)
		return (int)port;

	if (bracket && colon[-1] != ']')
		return -EINVAL;
	snprintf(host, sizeof(host), "%.*s", (int)(colon - address - 2 * bracket),
		 address + bracket);
	if (addr_parse(host, &addr) || (!bracket && strchr(host, ':')))
		return -EINVAL;
	return (int)port;
}

static bool node_is_leaving(const struct health *health)
{
	const struct kube_node *node = store_node(health->agent->store, health->agent->node_name);

	return node ? kube_node_is_leaving(node) : health->was_leaving;
}

static uint32_t local_endpoints(const struct health_port *port)
{
	return port->owner ? port->owner->local_endpoints : port->restored_endpoints;
}

static void answer_node(const char *path, struct http_listener_reply *reply, void *context)
{
	const struct health *health = context;

	health_answer_node(path, node_is_leaving(health), health->updated, reply);
}

static void answer_service(const char *path, struct http_listener_reply *reply, void *context)
{
	const struct health_port *port = context;

	health_answer_service(port->namespace, port->name, local_endpoints(port), reply);
}

static bool kube_proxy_is_running(const struct health *health)
{
	return health->error == -EADDRINUSE;
}

static void port_free(struct health *health, struct health_port *port)
{
	DL_DELETE(health->ports, port);
	health->unbound_count -= !port->listener;
	http_listener_close(port->listener);
	intern_unref(port->namespace);
	intern_unref(port->name);
	free(port);
}

static struct health_port *port_new(struct health *health, const char *namespace, const char *name,
				    uint16_t number)
{
	struct health_port *port = calloc(1, sizeof(*port));

	if (port) {
		port->namespace = intern(namespace);
		port->name = intern(name);
		port->number = number;
		port->first_try_ms = monotonic_ms();
		DL_APPEND(health->ports, port);
		health->unbound_count++;
		if (port->namespace && port->name)
			return port;
		port_free(health, port);
	}
	log_error("no memory for the healthCheckNodePort of %s/%s", namespace, name);
	return NULL;
}

static struct health_port *find_restored(const struct health *health, const struct owner *owner)
{
	for (struct health_port *port = health->ports; port; port = port->next) {
		if (!port->owner && port->number == owner->health_port &&
		    port->namespace == owner->key.namespace && port->name == owner->key.name)
			return port;
	}
	return NULL;
}

void health_follow(struct health *health, const struct owner *owner, uint16_t old_port)
{
	struct health_port *port = NULL;

	if (old_port)
		DL_SEARCH_SCALAR(health->ports, port, owner, owner);
	if (port)
		port_free(health, port);
	if (!owner->health_port)
		return;

	port = find_restored(health, owner);
	if (!port)
		port = port_new(health, owner->key.namespace, owner->key.name, owner->health_port);
	if (port)
		port->owner = owner;
}

static const char *saved_path(const struct health *health, char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, "%s/" HEALTH_RECORD_NAME, health->agent->run_dir);
	return path;
}

void health_restore(struct health *health)
{
	AUTO(health_record_clear) struct health_record record = {};
	char path[PATH_MAX];
	int error = health_record_load(&record, saved_path(health, path));

	if (error && error != -ENOENT)
		log_warn("cannot read %s; health checks wait until the Services are read", path);
	if (error)
		return;
	health->was_leaving = record.node_leaving;
	for (size_t i = 0; i < record.services.count; i++) {
		const struct service_health *service = &record.services.items[i];
		struct health_port *port =
			port_new(health, service->namespace, service->name, service->port);

		if (port)
			port->restored_endpoints = service->local_endpoints;
	}
}

bool health_record_is_lost(struct health *health)
{
	char path[PATH_MAX];

	if (!access(saved_path(health, path), F_OK))
		return false;
	free(take(health->saved));
	return true;
}

void health_drop_restored(struct health *health)
{
	struct health_port *port, *next;

	DL_FOREACH_SAFE(health->ports, port, next)
		if (!port->owner)
			port_free(health, port);
	health->was_leaving = false;
}

static int compare_ints(const void *a, const void *b)
{
	return ORDER(*(const int *)a, *(const int *)b);
}

/* By these `weft serve-health` can tell when a pod has gone while there was no agent. */
static cJSON *local_links(const struct agent *agent, const struct health_port *port)
{
	AUTO(free) int *links = NULL;
	size_t count = 0;

	for (const struct kube_slice *slice =
		     store_first_slice(agent->store, port->namespace, port->name);
	     slice; slice = store_next_slice(slice)) {
		for (size_t i = 0; i < slice->endpoint_count; i++) {
			const struct endpoint *pod =
				endpoint_by_addr(agent->endpoints, &slice->endpoints[i].addr);

			if (pod && slice->endpoints[i].ready)
				array_push(links, count, (int)pod->value.ifindex);
		}
	}
	array_sort_unique(links, count, compare_ints);
	return count ? cJSON_CreateIntArray(links, (int)count) : cJSON_CreateArray();
}

static char *saved_text(const struct health *health)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	const struct agent *agent = health->agent;
	cJSON *ports;

	cJSON_AddNumberToObject(json, "version", HEALTH_RECORD_VERSION);
	cJSON_AddStringToObject(json, "address", health->listener ? health->address : "");
	cJSON_AddBoolToObject(json, "nodeLeaving", node_is_leaving(health));
	if (cluster_has_api(agent->cluster)) {
		cJSON_AddStringToObject(json, "node", agent->node_name);
		cJSON_AddStringToObject(json, "kubeconfig",
					config_string(agent->config, "kubeconfig"));
		cJSON_AddStringToObject(json, "apiServer",
					config_string(agent->config, "apiServer"));
	}
	ports = cJSON_AddArrayToObject(json, "ports");
	for (const struct health_port *port = ports ? health->ports : NULL; port;
	     port = port->next) {
		cJSON *item = cJSON_CreateObject();

		cJSON_AddStringToObject(item, "namespace", port->namespace);
		cJSON_AddStringToObject(item, "name", port->name);
		cJSON_AddNumberToObject(item, "port", port->number);
		cJSON_AddNumberToObject(item, "localEndpoints", local_endpoints(port));
		cJSON_AddBoolToObject(item, "listening", port->listener != NULL);
		cJSON_AddItemToObject(item, "links", local_links(agent, port));
		cJSON_AddItemToArray(ports, item);
	}
	return cJSON_PrintUnformatted(json);
}

int health_save(struct health *health)
{
	AUTO(free) char *text = saved_text(health);
	char path[PATH_MAX];
	int error;

	if (text && health->saved && !strcmp(text, health->saved))
		return 0;
	free(take(health->saved));
	saved_path(health, path);
	error = text ? file_write_atomic(path, text, strlen(text), 0600) : -ENOMEM;
	if (error && error != health->save_error)
		log_errno(error, "cannot write %s", path);
	health->save_error = error;

	/* It is better that the next agent gives no answer than one that is out of date. */
	if (error)
		unlink(path);
	else
		health->saved = take(text);
	return error;
}

static void bind_node_port(struct health *health)
{
	int error = http_listener_share(&health->listener, health->agent->base, health->address,
					answer_node, health);

	if (error == health->error)
		return;
	if (error == -EADDRINUSE)
		log_info("health address %s is in use, presumably by kube-proxy; "
			 "it will be taken over when it is free",
			 health->address);
	else if (error)
		log_errno(error, "cannot listen on services.healthAddress %s", health->address);
	else
		log_info("took over the health address %s", health->address);
	health->error = error;
}

static void report_port(const struct health *health, const struct health_port *port)
{
	struct agent *agent = health->agent;
	const struct kube_object *service =
		store_get(agent->store, KUBE_SERVICE, port->namespace, port->name);

	log_warn("Service %s/%s: cannot listen on healthCheckNodePort %u: %s", port->namespace,
		 port->name, port->number, strerror(-port->error));
	cluster_event(agent->cluster, service, KUBE_WARNING, "HealthCheckPortUnavailable",
		      "Node %s cannot listen on healthCheckNodePort %u: %s", agent->node_name,
		      port->number, strerror(-port->error));
}

static void bind_service_port(struct health *health, struct health_port *port, uint64_t now_ms)
{
	uint64_t waited_ms = now_ms - port->first_try_ms;
	char address[8];

	if (kube_proxy_is_running(health) && waited_ms < KUBE_PROXY_HEAD_START_MS)
		return;

	snprintf(address, sizeof(address), ":%u", port->number);
	port->error = http_listener_share(&port->listener, health->agent->base, address,
					  answer_service, port);
	if (!port->error) {
		health->unbound_count--;
		port->reported = false;
	} else if (kube_proxy_is_running(health) && port->error == -EADDRINUSE) {
		port->reported = false;
	} else if (port->owner && !port->reported && waited_ms >= REPORT_AFTER_MS) {
		port->reported = true;
		report_port(health, port);
	}
}

bool health_bind(struct health *health)
{
	size_t unbound = health->unbound_count + !health->listener;
	bool was_running = kube_proxy_is_running(health);
	uint64_t now_ms = monotonic_ms();

	if (!health->listener && health->address[0])
		bind_node_port(health);

	for (struct health_port *p = health->unbound_count ? health->ports : NULL; p; p = p->next) {
		/* A process that exits gives up its ports one by one. */
		if (was_running && !kube_proxy_is_running(health))
			p->first_try_ms = now_ms;
		if (!p->listener)
			bind_service_port(health, p, now_ms);
	}
	return health->unbound_count + !health->listener != unbound;
}

void health_status(const struct health *health, struct status *status)
{
	const char *state = health->listener		    ? "listening"
			    : kube_proxy_is_running(health) ? "inUse"
			    : health->error		    ? "failed"
			    : health->address[0]	    ? "waiting"
							    : "off";

	cJSON_AddStringToObject(status_fields(status), "healthPort", state);
	if (health->error && !kube_proxy_is_running(health))
		status_problem(status, "Set services.healthAddress to an address of this node.",
			       "cannot listen on %s: %s", health->address,
			       strerror(-health->error));

	for (const struct health_port *port = health->ports; port; port = port->next) {
		if (port->reported)
			status_problem(status,
				       "Stop the process that holds the port: `ss -ltnp` names it.",
				       "Service %s/%s: cannot listen on healthCheckNodePort %u: %s",
				       port->namespace, port->name, port->number,
				       strerror(-port->error));
	}
}

void health_clear(struct health *health)
{
	while (health->ports)
		port_free(health, health->ports);
	http_listener_close(take(health->listener));
	free(take(health->saved));
}
