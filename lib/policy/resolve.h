/*
 * Some peers stand for other objects: Services, CIDR groups, and the API server's endpoints. They
 * are replaced by what those objects say now, before anything else looks at a rule.
 */
#pragma once

#include "lib/kube/store/store.h"

#define RESOLVED_KINDS (KUBE_BIT(KUBE_SERVICE) | KUBE_BIT(KUBE_SLICE) | KUBE_BIT(KUBE_CIDR_GROUP))

bool rules_have_references(const struct kube_rules *rules);

/* The items are interned, so equal results have equal pointers. The caller owns a reference. */
struct kube_rules rules_resolve(const struct store *store, const struct kube_rules *rules);

/* Whether this change to an object of RESOLVED_KINDS can alter a result. Either may be NULL. */
bool change_affects_references(const struct store *store, const struct kube_object *old,
			       const struct kube_object *new);
