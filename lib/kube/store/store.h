/*
 * The cluster's objects, indexed, with notice of every change.
 *
 * A pointer from the store is good until the callback for its replacement or removal returns,
 * unless kube_object_ref() keeps it. Names given to lookups need not be interned.
 */
#pragma once

#include "lib/kube/objects/objects.h"

#define KUBE_ALL_KINDS (KUBE_BIT(KUBE_KIND_COUNT) - 1)

struct store;

/* Callbacks may be NULL. They may read the store but not change it. */
struct store_subscriber {
	unsigned int kinds; /* KUBE_BIT()s */
	/*
	 * The store already shows the change. `old` is NULL for an addition and `new` for a
	 * removal. An object made again under its old name comes as a change with another uid.
	 */
	void (*on_change)(void *context, const struct kube_object *old,
			  const struct kube_object *new);
	/*
	 * Ends a run of changes to these kinds. In a burst it may come up to 100 ms after them.
	 * Also called when any kind becomes synced, so this is the place to test store_synced().
	 */
	void (*on_batch)(void *context);
	void *context;
};

int store_new(struct store **out);
void store_free(struct store *store);
DEFINE_AUTO(struct store *, store_free)

/* Copies `subscriber`. Subscribers are called in this order. Present objects are not replayed. */
int store_subscribe(struct store *store, const struct store_subscriber *subscriber);
void store_unsubscribe(struct store *store, const void *context);

/* Whether each of these kinds has been read in full once. It never turns false again. */
bool store_synced(const struct store *store, unsigned int kinds);

/* Why pods of other nodes may be needed. */
enum pod_need {
	POD_NEED_FLOWS,
	POD_NEED_POLICY,
	POD_NEED_TAKEOVER, /* of the previous agent's policy tables */
	POD_NEED_EXPLAIN,
	POD_NEED_GATEWAYS,
	POD_NEED_MIGRATION, /* the old plugin's pods may have addresses in this node's blocks */
	POD_NEED_JUMBO,
	POD_NEED_COUNT,
};

/*
 * A synced store has this node's pods. Whoever relies on the others declares a need, and waits for
 * store_has_all_pods(), which comes with an on_batch for Pods and lasts while any need does.
 */
void store_need_all_pods(struct store *store, enum pod_need need, bool needed);
bool store_has_all_pods(const struct store *store);

/* Whether this need has been declared, and is not met yet. */
bool store_awaits_pods(const struct store *store, enum pod_need need);

/* A bit for each enum pod_need. */
unsigned int store_pod_needs(const struct store *store);

size_t store_count(const struct store *store, enum kube_kind kind);

/* `namespace` is ignored for cluster-wide kinds. */
const struct kube_object *store_get(const struct store *store, enum kube_kind kind,
				    const char *namespace, const char *name);
const struct kube_node *store_node(const struct store *store, const char *name);
const struct kube_namespace *store_namespace(const struct store *store, const char *name);
const struct kube_pod *store_pod(const struct store *store, const char *namespace,
				 const char *name);
const struct kube_service *store_service(const struct store *store, const char *namespace,
					 const char *name);

/* Says whether a Pod can have an address that its status shows. */
struct pod_address_check {
	bool (*may_have)(const struct kube_pod *pod, const struct ip_addr *addr,
			 const void *context);
	const void *context;
};

/* The check is borrowed, and may be NULL. It may depend on the Pod's Node, and on its Leases. */
void store_check_pod_addresses(struct store *store, const struct pod_address_check *check);

/*
 * Among pods that kube_pod_holds_addresses() and pass the check: one that is not being deleted
 * before one that is, then the youngest.
 */
const struct kube_pod *store_pod_by_addr(const struct store *store, const struct ip_addr *addr);
/* The same, as if this pod did not exist. */
const struct kube_pod *store_other_pod_by_addr(const struct store *store,
					       const struct ip_addr *addr,
					       const struct kube_pod *pod);
/* The same as store_pod_by_addr(), without the check. */
const struct kube_pod *store_pod_showing(const struct store *store, const struct ip_addr *addr);
/*
 * One that is not being deleted, then one that is reachable, then one whose first InternalIP it is,
 * then the one that had it first, then the oldest. Of unreachable ones, the youngest.
 */
const struct kube_node *store_node_by_addr(const struct store *store, const struct ip_addr *addr);
/* By ClusterIP. */
const struct kube_service *store_service_by_addr(const struct store *store,
						 const struct ip_addr *addr);

/* Walks, in no particular order. Each ends with NULL. */
const struct kube_object *store_first(const struct store *store, enum kube_kind kind);
const struct kube_object *store_next(const struct kube_object *object);
const struct kube_object *store_first_in(const struct store *store, enum kube_kind kind,
					 const char *namespace);
const struct kube_object *store_next_in(const struct kube_object *object);
const struct kube_slice *store_first_slice(const struct store *store, const char *namespace,
					   const char *service);
const struct kube_slice *store_next_slice(const struct kube_slice *slice);
const struct kube_pod *store_first_pod_on(const struct store *store, const char *node);
const struct kube_pod *store_next_pod_on(const struct kube_pod *pod);

/* ---- For the sources of objects (watches and manifests), and for tests ---- */

/* Takes its own reference. Nobody is told if an equal object is already there. */
int store_put(struct store *store, const struct kube_object *object);
void store_remove(struct store *store, enum kube_kind kind, const char *namespace,
		  const char *name);
void store_mark_synced(struct store *store, unsigned int kinds);
/* A new store counts as having all pods. */
void store_set_all_pods(struct store *store, bool all);
void store_on_pod_needs(struct store *store, void (*changed)(void *context), void *context);
/* Calls on_batch where it is due. */
void store_flush(struct store *store);

/*
 * Mark and sweep, to replace everything of a kind: store_sweep_begin() makes every object stale,
 * store_put() makes one fresh, and store_sweep_end() removes those that are still stale.
 */
void store_sweep_begin(struct store *store, enum kube_kind kind);
void store_set_fresh(struct store *store, const struct kube_object *stored, bool fresh);
bool store_is_fresh(const struct store *store, const struct kube_object *stored);
void store_sweep_end(struct store *store, enum kube_kind kind);

/*
 * Does the work of store_sweep_end() for at most `limit` objects, and returns whether there are
 * more. A stale object stays if its version is higher than `keep_above`.
 */
bool store_sweep_some(struct store *store, enum kube_kind kind, uint64_t keep_above, size_t limit);

/* How a set of manifests came by a name. The store keeps this across the object's versions. */
enum store_origin {
	ORIGIN_DEFINED,
	ORIGIN_REPEATED, /* it is defined more than once */
	ORIGIN_IMPLIED,	 /* a Namespace that objects are in, but that nothing defines */
};

void store_set_origin(const struct kube_object *stored, enum store_origin origin);
enum store_origin store_origin(const struct kube_object *stored);
