#include "agent/ipam/claim.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/text.h"

#define NAME_PREFIX_LENGTH (sizeof("weft-v4-") - 1)

char *claim_name(char out[CLAIM_NAME_SIZE], enum family family, uint32_t index)
{
	snprintf(out, CLAIM_NAME_SIZE, "weft-v%c-%u", family == FAMILY_V4 ? '4' : '6', index);
	return out;
}

/* Only one spelling counts, because the name is what makes a claim exclusive. */
int claim_parse_name(const char *name, enum family *family, uint32_t *index)
{
	bool v4 = strncmp(name, "weft-v4-", NAME_PREFIX_LENGTH) == 0;
	const char *digits;
	int64_t number;

	if (!v4 && strncmp(name, "weft-v6-", NAME_PREFIX_LENGTH) != 0)
		return -ENOMSG;
	digits = name + NAME_PREFIX_LENGTH;
	if (text_parse_int(digits, 0, UINT32_MAX, &number) || digits[0] == '-' ||
	    (digits[0] == '0' && digits[1]))
		return -ENOMSG;
	*family = v4 ? FAMILY_V4 : FAMILY_V6;
	*index = number;
	return 0;
}

int claim_from_lease(const struct kube_lease *lease, struct claim *out)
{
	const char *version = labels_get(&lease->meta.annotations, CLAIM_VERSION_KEY);
	const char *range = labels_get(&lease->meta.annotations, CLAIM_RANGE_KEY);
	const char *size = labels_get(&lease->meta.annotations, CLAIM_BLOCK_SIZE_KEY);
	struct claim claim = { .node = lease->holder };
	enum family family;
	int64_t length;

	if (claim_parse_name(lease->meta.name, &family, &claim.index))
		return -ENOMSG;
	if (version && strcmp(version, CLAIM_VERSION) != 0)
		return -EPROTONOSUPPORT;
	if (!version || !range || !size || !lease->holder[0])
		return -EINVAL;
	if (prefix_parse(range, &claim.range) || prefix_family(&claim.range) != family ||
	    text_parse_int(size, 0, ADDR_BITS, &length) ||
	    prefix_subnet(&claim.range, length, claim.index, &claim.block))
		return -EINVAL;

	*out = claim;
	return 0;
}

static bool add_decimal(cJSON *object, const char *key, uint64_t number)
{
	char text[24];

	snprintf(text, sizeof(text), "%" PRIu64, number);
	return cJSON_AddStringToObject(object, key, text);
}

/* With an owner, Kubernetes deletes the Lease when the Node is deleted. */
static bool add_owner(cJSON *metadata, const struct kube_node *node)
{
	cJSON *owners = cJSON_AddArrayToObject(metadata, "ownerReferences");
	cJSON *owner = owners ? cJSON_CreateObject() : NULL;

	return cJSON_AddItemToArray(owners, owner) &&
	       cJSON_AddStringToObject(owner, "apiVersion", "v1") &&
	       cJSON_AddStringToObject(owner, "kind", "Node") &&
	       cJSON_AddStringToObject(owner, "name", node->meta.name) &&
	       cJSON_AddStringToObject(owner, "uid", node->meta.uid);
}

cJSON *node_lease_new(const struct kube_node *node, const char *name,
		      const struct kube_lease *replaced, cJSON **annotations)
{
	AUTO(cJSON_Delete) cJSON *lease = cJSON_CreateObject();
	cJSON *metadata = cJSON_AddObjectToObject(lease, "metadata");
	cJSON *labels = cJSON_AddObjectToObject(metadata, "labels");
	cJSON *spec = cJSON_AddObjectToObject(lease, "spec");

	*annotations = cJSON_AddObjectToObject(metadata, "annotations");
	if (cJSON_AddStringToObject(lease, "apiVersion", kube_kinds[KUBE_LEASE].api_version) &&
	    cJSON_AddStringToObject(lease, "kind", "Lease") &&
	    cJSON_AddStringToObject(metadata, "name", name) &&
	    cJSON_AddStringToObject(labels, KUBE_LEASE_LABEL, "") &&
	    cJSON_AddStringToObject(spec, "holderIdentity", node->meta.name) &&
	    (!*node->meta.uid || add_owner(metadata, node)) &&
	    (!replaced || add_decimal(metadata, "resourceVersion", replaced->meta.version)))
		return take(lease);
	return NULL;
}

cJSON *claim_to_lease(const struct kube_node *node, const struct ip_prefix *range,
		      unsigned int block_length, uint32_t index, const struct kube_lease *replaced)
{
	AUTO(cJSON_Delete) cJSON *lease = NULL;
	char name[CLAIM_NAME_SIZE];
	cJSON *annotations;

	claim_name(name, prefix_family(range), index);
	lease = node_lease_new(node, name, replaced, &annotations);
	if (lease && add_decimal(annotations, CLAIM_BLOCK_SIZE_KEY, block_length) &&
	    cJSON_AddStringToObject(annotations, CLAIM_RANGE_KEY, prefix_text(range)) &&
	    cJSON_AddStringToObject(annotations, CLAIM_VERSION_KEY, CLAIM_VERSION))
		return take(lease);
	return NULL;
}

cJSON *claim_delete_options(const struct kube_lease *lease)
{
	AUTO(cJSON_Delete) cJSON *options = cJSON_CreateObject();
	cJSON *conditions = cJSON_AddObjectToObject(options, "preconditions");

	if (cJSON_AddStringToObject(conditions, "uid", lease->meta.uid) &&
	    add_decimal(conditions, "resourceVersion", lease->meta.version))
		return take(options);
	return NULL;
}
