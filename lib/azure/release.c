#include "lib/azure/release.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/kube/store/store.h"

#define ID_MAX (INT64_MAX / 2) /* so that counting on from it cannot overflow */

struct release release_read(const struct kube_object *object)
{
	const char *id = object ? labels_get(&object->annotations, RELEASE_ID_KEY) : NULL;
	struct release release;

	if (!id || text_parse_int(id, 1, ID_MAX, &release.id))
		return (struct release){ 0, "" };
	release.addrs = labels_get(&object->annotations, RELEASE_KEY) ?: "";
	return release;
}

bool release_write(cJSON *annotations, struct release release)
{
	char id[24];

	snprintf(id, sizeof(id), "%" PRId64, release.id);
	return cJSON_AddStringToObject(annotations, RELEASE_ID_KEY, id) &&
	       cJSON_AddStringToObject(annotations, RELEASE_KEY, release.addrs);
}

bool release_equal(struct release a, struct release b)
{
	return a.id == b.id && strcmp(a.addrs, b.addrs) == 0;
}

const struct kube_lease *vnet_lease_find(const struct store *store, const char *namespace,
					 const char *node)
{
	char name[320];

	snprintf(name, sizeof(name), VNET_LEASE_PREFIX "%s", node);
	return kube_as_lease(store_get(store, KUBE_LEASE, namespace, name));
}

static const char *annotation_of(const struct kube_lease *lease, const char *key)
{
	const char *value = lease ? labels_get(&lease->meta.annotations, key) : NULL;

	return value ?: "";
}

const char *vnet_lease_missing(const struct kube_lease *lease)
{
	return annotation_of(lease, MISSING_KEY);
}

const char *vnet_lease_missing_from(const struct kube_lease *lease)
{
	return annotation_of(lease, MISSING_FROM_KEY);
}
