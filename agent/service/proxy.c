#include "agent/service/proxy.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/addr.h"
#include "lib/intern.h"
#include "lib/log.h"

/* The first fault that one update of an owner met. */
struct outcome {
	char problem[512];
	bool retry;
};

#define frontend_text(key) frontend_format((char[FRONTEND_TEXT_SIZE]){ 0 }, key)

PRINTF(2, 3) static void note(struct outcome *outcome, const char *format, ...)
{
	va_list args;

	if (outcome->problem[0])
		return;
	va_start(args, format);
	vsnprintf(outcome->problem, sizeof(outcome->problem), format, args);
	va_end(args);
}

static void note_no_memory(struct outcome *outcome)
{
	note(outcome, "the agent ran out of memory");
	outcome->retry = true;
}

/* The strings are interned, so their addresses stand for them. */
static uint32_t owner_hash(const struct owner_key *key)
{
	return hash_mix((uint32_t)(uintptr_t)key->namespace, (uint32_t)(uintptr_t)key->name);
}

static struct owner *owner_find(const struct proxy *proxy, const struct owner_key *key)
{
	uint32_t hash = owner_hash(key);
	struct owner *owner;

	HASH_FIND_BYHASHVALUE(hh, proxy->owners, key, sizeof(*key), hash, owner);
	return owner;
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
	HASH_ADD_BYHASHVALUE(hh, proxy->owners, key, sizeof(*key), owner_hash(key), owner);
	return owner;
}

static void owner_free(struct proxy *proxy, struct owner *owner)
{
	HASH_DEL(proxy->owners, owner);
	intern_unref(owner->key.namespace);
	intern_unref(owner->key.name);
	free(owner->problem);
	free(owner);
}

static void owner_mark(struct proxy *proxy, struct owner *owner)
{
	if (owner->marked)
		return;
	owner->marked = true;
	owner->next_marked = NULL;
	*proxy->marked_tail = owner;
	proxy->marked_tail = &owner->next_marked;
}

static struct frontend *frontend_find(const struct proxy *proxy, const struct frontend_key *key)
{
	struct frontend *frontend;

	HASH_FIND(hh, proxy->frontends, key, sizeof(*key), frontend);
	return frontend;
}

/* Depends only on the objects, so every node and every restart chooses alike. */
static bool claim_beats(const struct claim *a, const struct claim *b)
{
	const struct owner *x = a->owner, *y = b->owner;

	if (a->kind != b->kind)
		return a->kind < b->kind;
	if (x->rank != y->rank)
		return x->rank < y->rank;
	return (strcmp(x->key.namespace, y->key.namespace) ?: strcmp(x->key.name, y->key.name)) < 0;
}

static const struct claim *frontend_winner(const struct frontend *frontend)
{
	const struct claim *best = frontend->claims;

	for (const struct claim *claim = best->rival; claim; claim = claim->rival) {
		if (claim_beats(claim, best))
			best = claim;
	}
	return best;
}

/* The winner must write the frontend, and the others must say who has it. */
static void mark_rivals(struct proxy *proxy, const struct frontend *frontend,
			const struct owner *except)
{
	const struct claim *winner = frontend_winner(frontend);

	for (struct claim *claim = frontend->claims; claim; claim = claim->rival) {
		if (claim->owner != except && (claim == winner || claim->kind < KIND_PROBE))
			owner_mark(proxy, claim->owner);
	}
}

static struct claim *claim_get(struct proxy *proxy, struct owner *owner,
			       const struct frontend_key *key)
{
	struct frontend *frontend = frontend_find(proxy, key);
	AUTO(free) struct claim *fresh = NULL;

	for (struct claim *claim = frontend ? frontend->claims : NULL; claim;
	     claim = claim->rival) {
		if (claim->owner == owner)
			return claim;
	}

	fresh = calloc(1, sizeof(*fresh));
	if (!fresh)
		return NULL;
	if (!frontend) {
		frontend = calloc(1, sizeof(*frontend));
		if (!frontend)
			return NULL;
		frontend->key = *key;
		HASH_ADD(hh, proxy->frontends, key, sizeof(*key), frontend);
	}
	fresh->owner = owner;
	fresh->frontend = frontend;
	LL_PREPEND2(frontend->claims, fresh, rival);
	LL_PREPEND(owner->claims, fresh);
	return take(fresh);
}

static void frontend_erase(struct proxy *proxy, const struct frontend_key *key)
{
	int error = service_tables_remove(proxy->tables, key);

	if (error)
		log_errno(error, "cannot remove the frontend %s", frontend_text(key));
}

static void claim_drop(struct proxy *proxy, struct claim *claim)
{
	struct frontend *frontend = claim->frontend;

	LL_DELETE2(frontend->claims, claim, rival);
	if (!frontend->claims) {
		frontend_erase(proxy, &frontend->key);
		HASH_DEL(proxy->frontends, frontend);
		free(frontend);
	} else if (frontend->holder == claim) {
		frontend->holder = NULL;
		frontend->orphaned = true;
		mark_rivals(proxy, frontend, NULL);
	}
	intern_unref(claim->port_name);
	free(claim);
}

static void note_refusal(struct outcome *outcome, const struct frontend_key *key, enum table table,
			 int error)
{
	const char *frontend = frontend_text(key);

	outcome->retry |= error != -E2BIG;
	if (error == -ENOSPC)
		note(outcome, "%s is not up to date: tables.%s is full", frontend,
		     table_name(table));
	else if (error == -E2BIG)
		note(outcome, "%s is not up to date: it needs more than %u entries in tables.%s",
		     frontend, BACKEND_SET_MAX, table_name(table));
	else
		note(outcome, "%s is not up to date: cannot write to tables.%s: %s", frontend,
		     table_name(table), strerror(-error));
}

static void claim_write(struct proxy *proxy, const struct claim *claim,
			const struct frontend_content *content, struct outcome *outcome)
{
	struct frontend *frontend = claim->frontend;
	const struct claim *winner = frontend_winner(frontend);
	enum table table;
	int error;

	if (winner != frontend->holder) {
		frontend->orphaned |= frontend->holder != NULL;
		frontend->holder = winner;
		mark_rivals(proxy, frontend, claim->owner);
	}
	if (winner != claim) {
		if (claim->kind < KIND_PROBE)
			note(outcome, "%s is taken by the %s of %s/%s",
			     frontend_text(&frontend->key), frontend_kind_name(winner->kind),
			     winner->owner->key.namespace, winner->owner->key.name);
		return;
	}

	error = service_tables_put(proxy->tables, &frontend->key, content, &table);
	if (error)
		note_refusal(outcome, &frontend->key, table, error);
	/* The last good state is worth keeping only if it is this owner's. */
	if (error && frontend->orphaned)
		frontend_erase(proxy, &frontend->key);
	frontend->orphaned = false;
}

static void apply_plan(struct proxy *proxy, struct owner *owner, const struct service_plan *plan,
		       struct outcome *outcome)
{
	for (struct claim *claim = owner->claims; claim; claim = claim->next)
		claim->wanted = false;

	for (size_t i = 0; i < plan->count; i++) {
		const struct planned_frontend *planned = &plan->frontends[i];
		struct claim *claim = claim_get(proxy, owner, &planned->key);

		if (!claim) {
			note_no_memory(outcome);
			continue;
		}
		if (claim->wanted)
			continue;
		claim->wanted = true;
		claim->kind = planned->kind;
		intern_unref(claim->port_name);
		claim->port_name = intern_ref(planned->port_name);
		claim_write(proxy, claim, &planned->content, outcome);
	}

	for (struct claim **link = &owner->claims; *link;) {
		struct claim *claim = *link;

		if (claim->wanted) {
			link = &claim->next;
			continue;
		}
		*link = claim->next;
		claim_drop(proxy, claim);
	}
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
	const struct kube_service *service;

	if (owner->key.endpoint)
		return owner->gone ? 0 : host_ports_compile(plan, owner->key.endpoint);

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
		note_no_memory(&outcome);
		set_outcome(proxy, owner, &outcome);
		return;
	}

	apply_plan(proxy, owner, &plan, &outcome);
	if (plan.unreachable_sctp_port)
		note(&outcome, "SCTP port %u must equal its targetPort",
		     plan.unreachable_sctp_port);
	if (!owner->gone && !owner->key.endpoint && !plan.count)
		note(&outcome, "it has no clusterIP");
	set_outcome(proxy, owner, &outcome);

	owner->local_endpoints = plan.local_endpoints;
	owner->health_port = plan.health_port;
	if (owner->health_port != old_port)
		proxy->hooks.health_port(owner, old_port, proxy->hooks.context);

	if (owner->gone && !owner->marked)
		owner_free(proxy, owner);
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
	for (struct owner *o = proxy->retry_count ? proxy->owners : NULL; o; o = o->hh.next) {
		if (o->retry)
			owner_mark(proxy, o);
	}
}

void proxy_resync(struct proxy *proxy)
{
	for (struct owner *owner = proxy->owners; owner; owner = owner->hh.next)
		owner_mark(proxy, owner);
	proxy->pruned = false;
}

static bool frontend_is_wanted(const struct frontend_key *key, void *context)
{
	return frontend_find(context, key);
}

bool proxy_run(struct proxy *proxy, unsigned int limit)
{
	int error;

	while (proxy->marked && limit--) {
		struct owner *owner = proxy->marked;

		proxy->marked = owner->next_marked;
		if (!proxy->marked)
			proxy->marked_tail = &proxy->marked;
		owner->marked = false;
		owner_update(proxy, owner);
	}
	if (proxy->marked || proxy->pruned || proxy->missed)
		return proxy->marked;

	error = service_tables_prune(proxy->tables, frontend_is_wanted, proxy);
	if (error)
		log_errno(error, "cannot remove the frontends of deleted Services");
	proxy->synced = proxy->pruned = true;
	return false;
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

const struct claim *proxy_holder(const struct proxy *proxy, const struct frontend_key *key)
{
	const struct frontend *frontend = frontend_find(proxy, key);

	return frontend ? frontend->holder : NULL;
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
	struct frontend *frontend, *next_frontend;
	struct owner *owner, *next_owner;
	struct claim *claim, *next_claim;

	if (!proxy)
		return;
	HASH_ITER(hh, proxy->frontends, frontend, next_frontend) {
		HASH_DEL(proxy->frontends, frontend);
		free(frontend);
	}
	HASH_ITER(hh, proxy->owners, owner, next_owner) {
		LL_FOREACH_SAFE(owner->claims, claim, next_claim) {
			intern_unref(claim->port_name);
			free(claim);
		}
		owner_free(proxy, owner);
	}
	intern_unref(proxy->node.name);
	intern_unref(proxy->node.zone);
	free(proxy);
}
