/*
 * The store claims to have all pods only once a list and its watch have brought them. It gives up
 * that claim only while nobody needs them, and before the first remote pod is dropped.
 */
#include "agent/cluster/pod_scope.h"

#include <errno.h>
#include <malloc.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/log.h"
#include "lib/base/timer.h"

/* A long list is out of date by its end, so the watch gets up to this long to catch up. */
#define CATCH_UP_MS 250
/* A list that is quicker than this is not worth a second watch. */
#define OWN_PODS_AFTER_MS 250
#define POLL_MS 10
#define LINGER_POLL_MS 1000
#define DROP_SLICE 1000

/* The agent cannot count pods that it does not watch. This is the ratio of Kubernetes' limits. */
#define PODS_PER_NODE 30

static struct store *store_of(const struct pod_scope *scope)
{
	return scope->watch->options.store;
}

static void enter(struct pod_scope *scope, enum scope_state state)
{
	own_pods_stop(take(scope->own_pods));
	scope->state = state;
	scope->needed_ms = state == POD_SCOPE_NODE ? 0 : monotonic_ms();
	store_set_all_pods(store_of(scope), state == POD_SCOPE_CLUSTER);
	store_flush(store_of(scope));
}

/* Returns whether any are left. */
static bool drop_remote_pods(struct pod_scope *scope)
{
	struct store *store = store_of(scope);
	const struct kube_object *pod = store_first(store, KUBE_POD);
	size_t dropped = 0;

	while (pod && dropped < DROP_SLICE) {
		const struct kube_object *next = store_next(pod);

		if (strcmp(kube_as_pod(pod)->node, scope->node) != 0) {
			store_remove(store, KUBE_POD, pod->namespace, pod->name);
			dropped++;
		}
		pod = next;
	}
	store_flush(store);
	if (!pod)
		malloc_trim(0);
	return pod;
}

static void narrow(struct pod_scope *scope)
{
	if (scope->state != POD_SCOPE_NODE)
		log_info("watching only this node's pods, since nothing needs the others");
	if (scope->state > POD_SCOPE_WAITING)
		watch_select_node(scope->watch, scope->node);
	enter(scope, POD_SCOPE_NODE);
	if (drop_remote_pods(scope))
		timer_arm(scope->timer, 0);
}

static bool has_caught_up(const struct watch *watch)
{
	return watch_open_for_ms(watch) > MIN(watch->listed_ms - watch->list_began_ms, CATCH_UP_MS);
}

static void widen(struct pod_scope *scope)
{
	struct store *store = store_of(scope);
	/* A starting agent lists at once, whatever its scope: rollouts spread the starts. */
	bool starting = store_pod_needs(store) & (1u << POD_NEED_TAKEOVER | 1u << POD_NEED_FLOWS);
	uint64_t now = monotonic_ms();

	if (scope->state == POD_SCOPE_NODE && !store_synced(store, KUBE_BIT(KUBE_POD))) {
		/* Names for flows can wait until the node has its own pods, and so can work. */
		if (store_pod_needs(store) == 1u << POD_NEED_FLOWS) {
			timer_arm(scope->timer, POLL_MS);
			return;
		}
		watch_select_node(scope->watch, NULL);
		enter(scope, POD_SCOPE_CLUSTER);
	}
	if (scope->state == POD_SCOPE_NODE) {
		size_t pods = store_count(store, KUBE_NODE) * PODS_PER_NODE;
		unsigned int wait_ms = starting ? 0 : watch_spread_ms(pods);

		log_info("other nodes' pods are needed: listing them in %u ms", wait_ms);
		scope->turn_ms = now + wait_ms;
		enter(scope, POD_SCOPE_WAITING);
	}
	if (scope->state == POD_SCOPE_WAITING && (starting || now >= scope->turn_ms)) {
		watch_select_node(scope->watch, NULL);
		scope->turn_ms = now;
		enter(scope, POD_SCOPE_LISTING);
	}
	/* If this fails, the next poll tries again. */
	if (scope->state == POD_SCOPE_LISTING && scope->watch->listing && !scope->own_pods &&
	    now - scope->turn_ms >= OWN_PODS_AFTER_MS)
		own_pods_start(&scope->own_pods, scope->watch, scope->node);
	if (scope->state == POD_SCOPE_LISTING && has_caught_up(scope->watch)) {
		log_info("watching the pods of every node");
		enter(scope, POD_SCOPE_CLUSTER);
	}
	if (scope->state != POD_SCOPE_CLUSTER)
		timer_arm(scope->timer, POLL_MS);
	else if (!store_pod_needs(store))
		timer_arm(scope->timer, LINGER_POLL_MS);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct pod_scope *scope = context;
	bool lingers = scope->needed_ms && monotonic_ms() - scope->needed_ms < scope->linger_ms;

	if (store_pod_needs(store_of(scope)) || lingers)
		widen(scope);
	else
		narrow(scope);
}

/* This may run inside the watch's own callback, where its request cannot be cancelled. */
static void on_needs(void *context)
{
	struct pod_scope *scope = context;

	scope->needed_ms = monotonic_ms();
	event_active(scope->timer, EV_TIMEOUT, 0);
}

int scope_start(struct pod_scope *scope, struct watch *watch, const char *node, uint64_t linger_ms)
{
	*scope = (struct pod_scope){ .watch = watch, .node = node, .linger_ms = linger_ms };
	scope->timer = evtimer_new(watch->options.base, on_timer, scope);
	if (!scope->timer)
		return -ENOMEM;
	watch_select_node(watch, node);
	store_set_all_pods(store_of(scope), false);
	store_on_pod_needs(store_of(scope), on_needs, scope);
	return 0;
}

void scope_stop(struct pod_scope *scope)
{
	if (!scope->timer)
		return;
	store_on_pod_needs(store_of(scope), NULL, NULL);
	own_pods_stop(take(scope->own_pods));
	event_free(take(scope->timer));
}
