#include "agent/fabric/encryption/key_lease.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/ipam/claim.h"
#include "lib/base/text.h"
#include "lib/policy/must.h"

#define VERSION "1"
#define VERSION_KEY "weft.io/version"
#define CURRENT_KEY "weft.io/current-key"
#define PORT_KEY "weft.io/port"
#define CLEARTEXT_KEY "weft.io/cleartext"
#define ADDRESSES_KEY "weft.io/addresses"

static const char *const slot_keys[WIREGUARD_SLOTS] = { "weft.io/key-0", "weft.io/key-1" };

const char *key_lease_node(const struct kube_lease *lease)
{
	size_t length = strlen(KEY_LEASE_PREFIX);

	if (!lease || strncmp(lease->meta.name, KEY_LEASE_PREFIX, length) != 0)
		return NULL;
	return strcmp(lease->meta.name + length, lease->holder) == 0 ? lease->holder : NULL;
}

const struct kube_lease *key_lease_find(const struct store *store, const char *namespace,
					const char *node)
{
	AUTO(free) char *name = must(text_printf(KEY_LEASE_PREFIX "%s", node));

	return kube_as_lease(store_get(store, KUBE_LEASE, namespace, name));
}

static const char *annotation(const struct kube_lease *lease, const char *key)
{
	return labels_get(&lease->meta.annotations, key) ?: "";
}

int key_lease_read(const struct kube_lease *lease, struct key_lease *out)
{
	struct key_lease content = {
		.refuses_cleartext = strcmp(annotation(lease, CLEARTEXT_KEY), "refused") == 0,
		.addresses = annotation(lease, ADDRESSES_KEY),
	};
	int64_t current, port;

	if (strcmp(annotation(lease, VERSION_KEY), VERSION) != 0)
		return *annotation(lease, VERSION_KEY) ? -EPROTONOSUPPORT : -EINVAL;
	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		const char *text = annotation(lease, slot_keys[slot]);

		if (*text && wireguard_key_parse(text, &content.keys[slot]))
			return -EINVAL;
	}
	if (text_parse_int(annotation(lease, CURRENT_KEY), 0, WIREGUARD_SLOTS - 1, &current) ||
	    text_parse_int(annotation(lease, PORT_KEY), 1, UINT16_MAX - 1, &port) ||
	    !wireguard_key_is_set(&content.keys[current]) ||
	    wireguard_key_compare(&content.keys[0], &content.keys[1]) == 0)
		return -EINVAL;
	content.current = current;
	content.port = port;
	*out = content;
	return 0;
}

bool key_lease_equal(const struct key_lease *a, const struct key_lease *b)
{
	return memcmp(a->keys, b->keys, sizeof(a->keys)) == 0 && a->current == b->current &&
	       a->port == b->port && a->refuses_cleartext == b->refuses_cleartext &&
	       strcmp(a->addresses, b->addresses) == 0;
}

cJSON *key_lease_write(const struct key_lease *content, const struct kube_node *node,
		       const struct kube_lease *replaced)
{
	AUTO(free) char *name = text_printf(KEY_LEASE_PREFIX "%s", node->meta.name);
	AUTO(cJSON_Delete) cJSON *lease = NULL;
	char port[sizeof("65535")];
	cJSON *out;

	lease = name ? node_lease_new(node, name, replaced, &out) : NULL;
	if (!lease)
		return NULL;
	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++)
		if (wireguard_key_is_set(&content->keys[slot]) &&
		    !cJSON_AddStringToObject(out, slot_keys[slot],
					     wireguard_key_text(&content->keys[slot])))
			return NULL;
	snprintf(port, sizeof(port), "%u", content->port);
	if (cJSON_AddStringToObject(out, VERSION_KEY, VERSION) &&
	    cJSON_AddStringToObject(out, CURRENT_KEY, content->current ? "1" : "0") &&
	    cJSON_AddStringToObject(out, PORT_KEY, port) &&
	    cJSON_AddStringToObject(out, CLEARTEXT_KEY,
				    content->refuses_cleartext ? "refused" : "accepted") &&
	    (!*content->addresses ||
	     cJSON_AddStringToObject(out, ADDRESSES_KEY, content->addresses)))
		return take(lease);
	return NULL;
}
