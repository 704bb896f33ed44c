#include "lib/flow/history/timeline.h"

static struct timeline_span *set_of(struct timeline *timeline, const struct timeline_key *key)
{
	const __be32 *word = key->addr.word;
	uint32_t hash = hash_mix(word[0] ^ word[2] ^ key->qualifier, word[1] + word[3]);

	return timeline->spans[hash % TIMELINE_SETS];
}

static bool has_key(const struct timeline_span *span, const struct timeline_key *key)
{
	return span->key.qualifier == key->qualifier && addr_equal(&span->key.addr, &key->addr);
}

void timeline_clear(struct timeline *timeline)
{
	for (size_t set = 0; set < TIMELINE_SETS; set++)
		for (size_t i = 0; i < TIMELINE_SET_SIZE && timeline->spans[set][i].name; i++)
			flow_name_unref(take(timeline->spans[set][i].name));
}

/* A set fills from its start and never has holes, so every scan stops at an empty span. */
struct flow_name *timeline_find(struct timeline *timeline, const struct timeline_key *key,
				uint64_t time_ns)
{
	struct timeline_span *span = set_of(timeline, key), *end = span + TIMELINE_SET_SIZE;

	for (; span < end && span->name; span++) {
		if (has_key(span, key) && span->since_ns <= time_ns && time_ns < span->until_ns) {
			span->used = ++timeline->clock;
			return span->name;
		}
	}
	return NULL;
}

void timeline_begin(struct timeline *timeline, const struct timeline_key *key,
		    struct flow_name *name, uint64_t since_ns)
{
	struct timeline_span *span = set_of(timeline, key), *end = span + TIMELINE_SET_SIZE;
	struct timeline_span *victim = span;

	if (!name)
		return;
	for (; span < end && span->name; span++) {
		if (has_key(span, key) && span->until_ns > since_ns)
			since_ns = span->until_ns;
		if (timeline->clock - span->used > timeline->clock - victim->used)
			victim = span;
	}
	if (since_ns == TIMELINE_FOREVER)
		return;
	if (span < end)
		victim = span;
	flow_name_ref(name);
	flow_name_unref(victim->name);
	*victim =
		(struct timeline_span){ *key, ++timeline->clock, since_ns, TIMELINE_FOREVER, name };
}

void timeline_end(struct timeline *timeline, const struct timeline_key *key, uint64_t time_ns)
{
	struct timeline_span *span = set_of(timeline, key), *end = span + TIMELINE_SET_SIZE;

	for (; span < end && span->name; span++)
		if (has_key(span, key) && span->until_ns == TIMELINE_FOREVER)
			span->until_ns = time_ns;
}
