#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "lib/base/hash_index.h"

#define ITEMS 300

struct item {
	uint32_t key;
	bool listed;
	struct hash_node node;
};

/* Poor on purpose, so that chains are long and some buckets empty. */
static uint32_t item_hash(const struct hash_node *node)
{
	return hash_entry(node, struct item, node)->key / 3 * 6;
}

static void unlist(struct hash_node *node)
{
	hash_entry(node, struct item, node)->listed = false;
}

static bool is_found(const struct hash_index *index, const struct item *item)
{
	const struct hash_node *node = hash_index_chain(index, item_hash(&item->node));

	while (node && node != &item->node)
		node = node->next;
	return node;
}

static void finds_and_walks_exactly_what_is_listed(void **state)
{
	struct hash_index index = { .hash = item_hash };
	struct item items[ITEMS] = {};
	uint32_t seed = 1;

	for (uint32_t i = 0; i < ITEMS; i++)
		items[i].key = i;
	for (int step = 0; step < 2000; step++) {
		struct item *item = &items[(seed = seed * 1103515245 + 12345) / 65536 % ITEMS];
		size_t walked = 0, listed = 0;

		(item->listed ? hash_index_remove : hash_index_add)(&index, &item->node);
		item->listed = !item->listed;
		if (step == 1000)
			hash_index_clear(&index, unlist);

		for (size_t i = 0; i < ITEMS; i++) {
			assert_int_equal(is_found(&index, &items[i]), items[i].listed);
			listed += items[i].listed;
		}
		for (struct hash_node *node = NULL; (node = hash_index_next(&index, node));)
			walked += hash_entry(node, struct item, node)->listed;
		assert_int_equal(walked, listed);
		assert_int_equal(index.count, listed);
	}
	hash_index_clear(&index, NULL);
}

struct pod {
	uint32_t id;
	struct hash_node by_id, by_name, by_alias, by_prefix;
	char name[16];
	const char *alias;
};

static struct hash_key name_after_prefix(const void *entry)
{
	const struct pod *pod = entry;

	return (struct hash_key){ pod->name + 4, pod->id < 10 ? 1 : pod->id < 100 ? 2 : 3 };
}

static void finds_entries_by_each_kind_of_key(void **state)
{
	struct hash_index ids = {}, names = {}, aliases = {}, numbers = {};
	uint32_t id = 42;
	struct pod *found;

	assert_null(hash_find(&ids, &id, sizeof(id)));
	for (uint32_t i = 0; i < ITEMS; i++) {
		struct pod *pod = calloc(1, sizeof(*pod));

		*pod = (struct pod){ .id = i, .alias = pod->name + 1 };
		snprintf(pod->name, sizeof(pod->name), "pod-%u", i);
		hash_add(&ids, pod, by_id, id);
		hash_add_string(&names, pod, by_name, name);
		hash_add_string(&aliases, pod, by_alias, alias);
		hash_add_by(&numbers, pod, by_prefix, name_after_prefix);
	}
	found = hash_find(&ids, &id, sizeof(id));
	assert_string_equal(found->name, "pod-42");
	assert_ptr_equal(hash_find_string(&names, "pod-42"), found);
	assert_ptr_equal(hash_find_string(&aliases, "od-42"), found);
	assert_ptr_equal(hash_find(&numbers, "42", 2), found);
	assert_null(hash_find_string(&names, "pod-"));

	hash_for_each(struct pod, pod, &names)
		hash_remove(&names, pod);
	assert_int_equal(names.count, 0);
	assert_null(names.buckets);
	hash_clear(&aliases, NULL);
	hash_clear(&numbers, NULL);
	hash_clear(&ids, free);
}

/* Addresses, ports and numbered names differ in a few bits, which may be anywhere in a key. */
static void similar_keys_spread_over_the_buckets(void **state)
{
	for (size_t size = 2; size <= 24; size++) {
		for (size_t at = 0; at + 1 < size; at++) {
			unsigned int load[1024] = {};
			uint8_t key[24] = {};

			for (unsigned int i = 0; i < 2048; i++) {
				key[at] = i >> 8;
				key[at + 1] = i;
				assert_in_range(++load[hash_bytes(key, size) % 1024], 1, 14);
			}
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(finds_and_walks_exactly_what_is_listed),
		cmocka_unit_test(finds_entries_by_each_kind_of_key),
		cmocka_unit_test(similar_keys_spread_over_the_buckets),
	};

	return cmocka_run_group_tests_name("hash index", tests, NULL, NULL);
}
