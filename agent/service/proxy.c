#include "agent/service/proxy.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "agent/service/claims.h"
#include "lib/base/intern.h"
#include "lib/base/log.h"

/* The strings are interned, so their addresses stand for them. */
static struct owner *owner_find(const struct proxy *proxy, const struct owner_key *key)
{
	return hash_find(&proxy->owners, key, sizeof(*key));
}

static struct owner *owner_get(struct proxy *proxy, const struct owner_key *key)
{
	struct owner *owner = owner_find(proxy, key);

	if (owner)
		return owner;
	owner = calloc(1, sizeof(*owner));
	if (!owner)
		return NULL;
	owner->key = *key;
	intern_ref(key->namespace);
	intern_ref(key->name);
	hash_add(&proxy->owners, owner, node, key);
	return owner;
}

static void owner_free(void *entry)
{
	struct owner *owner = entry;
	struct claim *claim, *next;

	LL_FOREACH_SAFE(owner->claims, claim, next) {
		intern_unref(claim->port_name);
		free(claim);
	}
	intern_unref(owner->key.namespace);
	intern_unref(owner->key.name);
	free(owner->problem);
	free(owner);
}

static void set_outcome(struct proxy *proxy, struct owner *owner, const struct outcome *outcome)
{
	proxy->retry_count += (size_t)outcome->retry - (size_t)owner->retry;
	owner->retry = outcome->retry;

	if (!strcmp(owner->problem ?: "", outcome->problem))
		return;
	proxy->problem_count -= owner->problem != NULL;
	free(owner->problem);
	owner->problem = outcome->problem[0] ? strdup(outcome->problem) : NULL;
	proxy->problem_count += owner->problem != NULL;
	proxy->hooks.problem(owner, proxy->hooks.context);
}

static int owner_compile(struct proxy *proxy, struct owner *owner, struct service_plan *plan)
{
	const struct endpoint *pod = owner->key.endpoint;
	const struct kube_service *service;

	if (pod && owner->gone)
		return 0;
	if (pod)
		return host_ports_compile(plan, pod->ports, pod->port_count, pod->addrs.addr);

	service = store_service(proxy->store, owner->key.namespace, owner->key.name);
	owner->gone = !service_is_proxied(service);
	if (service)
		owner->rank = service->meta.created_s;
	return service_compile(plan, proxy->store, service, &proxy->node);
}

/* May free the owner. */
static void owner_update(struct proxy *proxy, struct owner *owner)
{
	AUTO(service_plan_clear) struct service_plan plan = {};
	uint16_t old_port = owner->health_port;
	struct outcome outcome = {};

	if (owner_compile(proxy, owner, &plan)) {
		outcome_note_no_memory(&outcome);
		set_outcome(proxy, owner, &outcome);
		return;
	}

	claims_apply(proxy, owner, &plan, &outcome);
	if (plan.warning)
		outcome_note(&outcome, "%s", plan.warning);
	if (plan.has_refused_addr)
		outcome_note(
			&outcome,
			"its address %s is unspecified, loopback or link-local, and is left out",
			addr_text(&plan.refused_addr));
	if (!owner->gone && !owner->key.endpoint && !plan.count)
		outcome_note(&outcome, "it has no clusterIP");
	set_outcome(proxy, owner, &outcome);

	owner->local_endpoints = plan.local_endpoints;
	owner->health_port = plan.health_port;
	if (owner->health_port != old_port)
		proxy->hooks.health_port(owner, old_port, proxy->hooks.context);

	if (owner->gone && !owner->marked) {
		hash_remove(&proxy->owners, owner);
		owner_free(owner);
	}
}

void proxy_mark(struct proxy *proxy, const struct kube_object *object)
{
	const struct kube_slice *slice = kube_as_slice(object);
	struct owner_key key;
	struct owner *owner;

	if (!object)
		return;
	key = (struct owner_key){ object->namespace, slice ? slice->service : object->name, NULL };

	/* A slice matters only through its Service, whose own arrival makes the owner. */
	owner = slice ? owner_find(proxy, &key) : owner_get(proxy, &key);
	if (owner)
		owner_mark(proxy, owner);
	else if (!slice)
		proxy->missed = true;
}

static void mark_all_services(struct proxy *proxy)
{
	proxy->missed = false;
	for (const struct kube_object *object = store_first(proxy->store, KUBE_SERVICE); object;
	     object = store_next(object))
		proxy_mark(proxy, object);
}

void proxy_retry(struct proxy *proxy)
{
	if (proxy->missed)
		mark_all_services(proxy);
	if (!proxy->retry_count)
		return;
	hash_for_each(struct owner, owner, &proxy->owners) {
		if (owner->retry)
			owner_mark(proxy, owner);
	}
}

bool proxy_run(struct proxy *proxy, unsigned int limit)
{
	int result;

	while (proxy->marked && limit--) {
		struct owner *owner = proxy->marked;

		proxy->marked = owner->next_marked;
		if (!proxy->marked)
			proxy->marked_tail = &proxy->marked;
		owner->marked = false;
		owner_update(proxy, owner);
	}
	if (proxy->marked || proxy->synced || proxy->missed)
		return proxy->marked;

	result = service_tables_prune(proxy->tables);
	if (result < 0)
		log_errno(result, "cannot remove the frontends of deleted Services");
	proxy->synced = result <= 0;
	return !proxy->synced;
}

int proxy_add_endpoint(struct proxy *proxy, const struct endpoint *endpoint, bool now)
{
	struct owner_key key = { .endpoint = endpoint };
	struct owner *owner;

	if (!endpoint->port_count)
		return 0;
	key.namespace = intern(endpoint->pod_namespace);
	key.name = intern(endpoint->pod_name);
	owner = key.namespace && key.name ? owner_get(proxy, &key) : NULL;
	intern_unref(key.namespace);
	intern_unref(key.name);
	if (!owner)
		return -ENOMEM;

	/* Interface indexes rise, so a pod's newest sandbox wins over one that lingers. */
	owner->rank = -(int64_t)endpoint->value.ifindex;
	owner->gone = false;
	if (now)
		owner_update(proxy, owner);
	else
		owner_mark(proxy, owner);
	return 0;
}

void proxy_remove_endpoint(struct proxy *proxy, const struct endpoint *endpoint)
{
	struct owner_key key = { intern_find(endpoint->pod_namespace),
				 intern_find(endpoint->pod_name), endpoint };
	struct owner *owner = owner_find(proxy, &key);

	if (!owner)
		return;
	owner->gone = true;
	owner_update(proxy, owner);
}

int proxy_set_node(struct proxy *proxy, const struct service_node *node)
{
	struct service_node old = proxy->node, new = *node;

	new.name = intern(node->name);
	new.zone = intern(node->zone);
	if (!new.name || !new.zone) {
		intern_unref(new.name);
		intern_unref(new.zone);
		return -ENOMEM;
	}

	proxy->node = new;
	if (old.name != new.name || old.zone != new.zone || old.health_port != new.health_port ||
	    memcmp(old.addr, new.addr, sizeof(new.addr)))
		mark_all_services(proxy);
	intern_unref(old.name);
	intern_unref(old.zone);
	return 0;
}

int proxy_new(struct proxy **out, const struct store *store, struct service_tables *tables,
	      const struct proxy_hooks *hooks)
{
	struct proxy *proxy = calloc(1, sizeof(*proxy));

	if (!proxy)
		return -ENOMEM;
	proxy->store = store;
	proxy->tables = tables;
	proxy->hooks = *hooks;
	proxy->marked_tail = &proxy->marked;
	*out = proxy;
	return 0;
}

void proxy_free(struct proxy *proxy)
{
	if (!proxy)
		return;
	hash_clear(&proxy->owners, owner_free);
	intern_unref(proxy->node.name);
	intern_unref(proxy->node.zone);
	free(proxy);
}
