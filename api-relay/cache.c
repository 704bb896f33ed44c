#include "api-relay/cache.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/intern.h"
#include "lib/base/text.h"
#include "lib/kube/decode/decode.h"

#define METADATA_OPENING "{\"metadata\":{"

struct node_pods {
	struct hash_node by_name;
	const char *name; /* its pods keep it alive */
	struct record *pods;
};

struct record *record_ref(struct record *record)
{
	record->references++;
	return record;
}

void record_unref(struct record *record)
{
	if (--record->references)
		return;
	intern_unref(record->node);
	free(record);
}

/* Prints the metadata first, and without its version. Of a deleted object only the name matters. */
static char *print_object(cJSON *json, bool deleted)
{
	AUTO(cJSON_Delete) cJSON *ordered = cJSON_CreateObject();
	cJSON *metadata = cJSON_AddObjectToObject(ordered, "metadata");
	cJSON *original = cJSON_GetObjectItemCaseSensitive(json, "metadata");

	if (!metadata)
		return NULL;
	for (cJSON *member = original->child, *next; member; member = next) {
		next = member->next;
		if (deleted ? strcmp(member->string, "name") == 0 ||
				      strcmp(member->string, "namespace") == 0
			    : strcmp(member->string, "resourceVersion") != 0)
			cJSON_AddItemToArray(metadata,
					     cJSON_DetachItemViaPointer(original, member));
	}
	cJSON_Delete(cJSON_DetachItemViaPointer(json, original));
	while (!deleted && json->child)
		cJSON_AddItemToArray(ordered, cJSON_DetachItemViaPointer(json, json->child));
	return cJSON_PrintUnformatted(ordered);
}

static int record_new(struct record **out, enum kube_kind kind, cJSON *json, bool deleted)
{
	uint64_t version = kube_parse_version(json_string(json, "metadata.resourceVersion", ""));
	const char *node = kind == KUBE_POD ? json_string(json, "spec.nodeName", "") : "";
	const char *name = json_string(json, "metadata.name", "");
	AUTO(free)
	char *key = text_printf("%s/%s", json_string(json, "metadata.namespace", ""), name);
	AUTO(free) char *printed = NULL;
	struct record *record = NULL;
	const char *text;

	if (!version || !*name)
		return -EINVAL;
	node = intern(node);
	printed = print_object(json, deleted);
	if (node && key && printed)
		record = calloc(1, sizeof(*record) + strlen(key) + strlen(printed));
	if (!record) {
		intern_unref(node);
		return -ENOMEM;
	}
	text = printed + strlen(METADATA_OPENING);
	*record = (struct record){
		.version = version, .references = 1, .size = strlen(text), .node = node
	};
	record->text = memcpy(stpcpy(record->key, key) + 1, text, record->size);
	*out = record;
	return 0;
}

static int add_record(struct cache *cache, struct record *record)
{
	struct node_pods *node = hash_find_string(&cache->nodes, record->node);

	if (!node) {
		node = calloc(1, sizeof(*node));
		if (!node)
			return -ENOMEM;
		node->name = record->node;
		hash_add_string(&cache->nodes, node, by_name, name);
	}
	DL_APPEND(node->pods, record);
	hash_add_string(&cache->records, record, by_key, key);
	record_ref(record);
	return 0;
}

static void remove_record(struct cache *cache, struct record *record)
{
	struct node_pods *node = hash_find_string(&cache->nodes, record->node);

	DL_DELETE(node->pods, record);
	if (!node->pods) {
		hash_remove(&cache->nodes, node);
		free(node);
	}
	hash_remove(&cache->records, record);
	record_unref(record);
}

const struct change *cache_change(const struct cache *cache, uint64_t number)
{
	return &cache->history[number % HISTORY_CHANGES_MAX];
}

static void forget_oldest(struct cache *cache)
{
	struct record *record = cache_change(cache, cache->first++)->record;

	cache->forgotten_version = record->version;
	cache->history_bytes -= record->size;
	record_unref(record);
}

static void remember(struct cache *cache, const char *type, struct record *record)
{
	while (cache->next - cache->first == HISTORY_CHANGES_MAX ||
	       cache->history_bytes > HISTORY_BYTES_MAX)
		forget_oldest(cache);
	cache->history[cache->next++ % HISTORY_CHANGES_MAX] =
		(struct change){ type, record_ref(record) };
	cache->history_bytes += record->size;
}

/* Agents write Leases on the condition of their version, so they must hear of every one. */
static bool is_unchanged(const struct cache *cache, const struct record *old,
			 const struct record *new)
{
	return old && cache->kind != KUBE_LEASE &&
	       old->size == new->size &&memcmp(old->text, new->text, new->size) == 0;
}

int cache_take(struct cache *cache, enum reflector_change change, cJSON *json)
{
	AUTO(record_unref) struct record *record = NULL;
	bool deleted = change == REFLECTOR_DELETED;
	int err = record_new(&record, cache->kind, json, deleted);
	struct record *old;
	const char *type;

	if (err)
		return err;
	cache->history = cache->history ?: calloc(HISTORY_CHANGES_MAX, sizeof(*cache->history));
	if (!cache->history)
		return -ENOMEM;
	old = hash_find_string(&cache->records, record->key);
	if (!deleted && is_unchanged(cache, old, record))
		return 0;

	type = old ? "MODIFIED" : "ADDED";
	if (old)
		remove_record(cache, old);
	err = deleted ? 0 : add_record(cache, record);
	if (!err && change != REFLECTOR_LISTED)
		remember(cache, deleted ? "DELETED" : type, record);
	return err;
}

uint64_t cache_find_after(const struct cache *cache, uint64_t version)
{
	uint64_t low = cache->first, high = cache->next;

	while (low < high) {
		uint64_t middle = low + (high - low) / 2;

		if (cache_change(cache, middle)->record->version > version)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

struct record *cache_pods_on(const struct cache *cache, const char *node)
{
	const struct node_pods *found = hash_find_string(&cache->nodes, node);

	return found ? found->pods : NULL;
}

static void release_record(void *record)
{
	record_unref(record);
}

void cache_clear(struct cache *cache)
{
	while (cache->first < cache->next)
		forget_oldest(cache);
	free(take(cache->history));
	hash_clear(&cache->nodes, free);
	hash_clear(&cache->records, release_record);
	cache->first = ++cache->next;
	cache->forgotten_version = 0;
}
