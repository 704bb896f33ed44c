/*
 * Keys are prefixes, so any two are nested or apart. The longest of all the versions' keys that
 * matches a packet therefore finds in each version just the entry that the packet would find.
 */
#include "lib/policy/intersect.h"

static bool has_forwarded(const struct class_entries *version)
{
	for (size_t i = 0; i < version->fallback.count; i++) {
		if (version->fallback.items[i].key.variant == VARIANT_FORWARDED_V4)
			return true;
	}
	return false;
}

/* Spells out that a version treats forwarded clients as it treats their nodes. */
static void add_forwarded(struct rule_entries *entries)
{
	for (size_t i = 0, count = entries->count; i < count; i++) {
		struct rule_entry entry = entries->items[i];

		if (entry.key.variant != VARIANT_WHOLE)
			continue;
		entry.key.variant = VARIANT_FORWARDED_V4;
		must_push(entries, entry);
		entry.key.variant = VARIANT_FORWARDED_V6;
		must_push(entries, entry);
	}
}

static void prepare(struct rule_entries *entries, struct rule_entries *keys)
{
	for (size_t i = 0; i < entries->count; i++) {
		entries->items[i].key.set = entries->items[i].key.peer_class = 0;
		must_push(keys, entries->items[i]);
	}
	array_sort(entries->items, entries->count, rule_entry_compare);
}

static const struct rule_entry *longest_match(const struct rule_entries *entries,
					      struct rule_key key)
{
	while (entries->count) {
		const struct rule_entry *found = bsearch(&key, entries->items, entries->count,
							 sizeof(*found), rule_entry_compare);
		uint16_t port = key.port[0] << 8 | key.port[1];

		if (found || key.bits <= RULE_BITS_CLASS)
			return found;
		key.bits = key.bits > RULE_BITS_PROTO ? key.bits - 1 : RULE_BITS_CLASS;
		port &= 0xffffU << (RULE_BITS_PORT - key.bits);
		key.port[0] = port >> 8;
		key.port[1] = port & 0xff;
		if (key.bits == RULE_BITS_CLASS)
			key.proto = 0;
	}
	return NULL;
}

static uint32_t decision_of(const struct class_entries *version, struct rule_key key,
			    uint32_t missing)
{
	const struct rule_entry *entry = longest_match(&version->own, key);

	if (!entry)
		entry = longest_match(&version->fallback, key);
	return entry ? entry->decision : missing;
}

void entries_intersect(struct class_entries versions[2], uint32_t missing, struct rule_entries *out)
{
	for (int i = 0; i < 2; i++) {
		if (!has_forwarded(&versions[i]) && has_forwarded(&versions[!i])) {
			add_forwarded(&versions[i].own);
			add_forwarded(&versions[i].fallback);
		}
		prepare(&versions[i].own, out);
		prepare(&versions[i].fallback, out);
	}
	array_sort_unique(out->items, out->count, rule_entry_compare);
	for (size_t i = 0; i < out->count; i++) {
		struct rule_entry *entry = &out->items[i];

		entry->decision = decision_of(&versions[1], entry->key, missing);
		if (DECISION_VERDICT(entry->decision) <= VERDICT_AUDIT)
			entry->decision = decision_of(&versions[0], entry->key, missing);
	}
}
