#include "test/unit/policy/rig.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/kube/manifest/load.h"
#include "lib/base/addr.h"

#undef fail
#include <cmocka.h>

#define ROOMY 1000000
#define REST_TICKS 9
#define JOIN_TRIES 4
#define SCAN_BATCH 16

struct rig_entry {
	struct hash_node node;
	struct rig_entry *prev, *next;
	uint32_t number;      /* rises along the list */
	struct ip_prefix key; /* the largest of the three */
	uint32_t value;
};

static const size_t key_sizes[TABLE_COUNT] = {
	[TABLE_PEERS] = sizeof(struct ip_addr),
	[TABLE_PREFIXES] = sizeof(struct ip_prefix),
	[TABLE_RULES] = sizeof(struct rule_key),
	[TABLE_PATTERNS] = sizeof(struct chunk_key),
};

static struct rig_entry *entry_find(const struct rig *rig, enum table table, const void *key)
{
	return hash_find(&rig->index[table], key, key_sizes[table]);
}

static size_t length_slot(uint32_t set, uint32_t class, uint8_t protocol)
{
	return (((uint64_t)set * 8191 + class) * 257 + protocol) % RIG_LENGTH_SLOTS;
}

static void note_length(struct rig *rig, const struct rule_key *key)
{
	rig->rule_lengths[length_slot(key->set, key->peer_class, key->proto)] |=
		1U << (key->bits - RULE_BITS_CLASS);
}

static bool is_dead(struct rig *rig)
{
	return ++rig->writes >= rig->dies_at && rig->dies_at;
}

static int wrote(struct rig *rig, enum table table, const void *key)
{
	if (rig->written)
		rig->written(rig, table, key);
	return 0;
}

static uint32_t tables_count(void *self, enum table table)
{
	return rig_count(self, table);
}

static uint32_t tables_capacity(void *self, enum table table)
{
	return ((struct rig *)self)->capacity[table] ?: ROOMY;
}

static int tables_put(void *self, enum table table, const void *key, uint32_t value)
{
	struct rig *rig = self;
	struct rig_entry *entry = entry_find(rig, table, key);

	if (is_dead(rig))
		return -EIO;
	if (!entry && rig_count(rig, table) >= tables_capacity(rig, table))
		return -ENOSPC;
	if (!entry) {
		entry = must(calloc(1, sizeof(*entry)));
		memcpy(&entry->key, key, key_sizes[table]);
		entry->number = rig->writes;
		hash_add_sized(&rig->index[table], entry, node, key, key_sizes[table]);
		DL_APPEND(rig->entries[table], entry);
	}
	if (table == TABLE_RULES)
		note_length(rig, key);
	entry->value = value;
	return wrote(rig, table, key);
}

/* A hash stands for the chunk's cells. */
static int tables_put_chunk(void *self, const struct chunk_key *key, const uint32_t *cells)
{
	return tables_put(self, TABLE_PATTERNS, key,
			  hash_bytes(cells, sizeof(struct pattern_chunk)));
}

static bool tables_has_chunk(void *self, const struct chunk_key *key, const uint32_t *cells)
{
	const struct rig_entry *entry = entry_find(self, TABLE_PATTERNS, key);

	return entry && entry->value == hash_bytes(cells, sizeof(struct pattern_chunk));
}

static void entry_free(struct rig *rig, enum table table, struct rig_entry *entry)
{
	hash_remove(&rig->index[table], entry);
	DL_DELETE(rig->entries[table], entry);
	free(entry);
}

static int tables_remove(void *self, enum table table, const void *key)
{
	struct rig_entry *entry = entry_find(self, table, key);

	if (is_dead(self))
		return -EIO;
	if (entry)
		entry_free(self, table, entry);
	return wrote(self, table, key);
}

static int tables_scan(void *self, enum table table, struct table_cursor *cursor,
		       table_visit_fn *visit, void *context)
{
	struct rig_entry *entry, *next;
	struct rig *rig = self;
	int visited = 0;

	DL_FOREACH_SAFE(rig->entries[table], entry, next) {
		int error;

		if (entry->number < cursor->bucket)
			continue;
		cursor->bucket = entry->number;
		if (visited++ == SCAN_BATCH)
			return 1;
		rig->reads++;
		error = visit(&entry->key, &entry->value, context);
		if (error)
			return error;
	}
	*cursor = (struct table_cursor){};
	return 0;
}

static uint64_t tables_grace_begin(void *self)
{
	return ++((struct rig *)self)->graces_begun;
}

static bool tables_grace_has_passed(void *self, uint64_t period)
{
	return period <= ((struct rig *)self)->graces_passed;
}

struct policy_tables rig_tables(struct rig *rig)
{
	return (struct policy_tables){
		.put = tables_put,
		.remove = tables_remove,
		.scan = tables_scan,
		.put_chunk = tables_put_chunk,
		.has_chunk = tables_has_chunk,
		.count = tables_count,
		.capacity = tables_capacity,
		.grace_begin = tables_grace_begin,
		.grace_has_passed = tables_grace_has_passed,
		.self = rig,
	};
}

static void wake(void *context)
{
	((struct rig *)context)->marked = true;
}

struct policy_waker rig_waker(struct rig *rig)
{
	return (struct policy_waker){ wake, rig };
}

bool rig_step(struct rig *rig)
{
	if (!rig->marked && !rig->packets_linger && rig->graces_passed < rig->graces_begun) {
		rig->graces_passed = rig->graces_begun;
		rig->marked = true;
	}
	if (!rig->marked || !rig->policies)
		return false;
	rig->marked = false;
	if (policies_step(rig->policies, 0) == RECONCILE_MORE)
		rig->marked = true;
	return true;
}

void rig_reconcile(struct rig *rig)
{
	while (!rig->paused && rig_step(rig))
		continue;
}

void rig_tick(struct rig *rig)
{
	policies_tick(rig->policies);
	rig_reconcile(rig);
}

unsigned int rig_repair(struct rig *rig)
{
	unsigned int repaired;
	int result = policies_verify(rig->policies, true, 0, &repaired);

	while (result == RECONCILE_MORE)
		result = policies_verify(rig->policies, false, 0, &repaired);
	assert_int_equal(result, RECONCILE_DONE);
	return repaired;
}

uint32_t rig_count(const struct rig *rig, enum table table)
{
	return rig->index[table].count;
}

struct ip_addr rig_addr(const char *text)
{
	struct ip_addr addr;

	assert_int_equal(addr_parse(text, &addr), 0);
	return addr;
}

/* As the kernel's trie does, with no notion of families. */
static bool trie_matches(const struct ip_prefix *prefix, const struct ip_addr *addr)
{
	const uint8_t *a = (const uint8_t *)&prefix->addr, *b = (const uint8_t *)addr;
	unsigned int whole = prefix->bits / 8, rest = prefix->bits % 8;

	return memcmp(a, b, whole) == 0 && (!rest || !((a[whole] ^ b[whole]) >> (8 - rest)));
}

uint32_t rig_class(const struct rig *rig, const struct ip_addr *peer)
{
	const struct rig_entry *best = entry_find(rig, TABLE_PEERS, peer);

	if (best)
		return best->value;
	for (const struct rig_entry *entry = rig->entries[TABLE_PREFIXES]; entry;
	     entry = entry->next) {
		if ((!best || entry->key.bits > best->key.bits) && trie_matches(&entry->key, peer))
			best = entry;
	}
	return best ? best->value : CLASS_ANY;
}

uint32_t rig_set(const struct rig *rig, int slot, enum direction direction)
{
	const struct policy_binding *binding = &rig->pods[slot].binding;

	return direction == INGRESS ? binding->ingress_set : binding->egress_set;
}

/* Most of the random test's time is spent here, so lengths that no rule has are not looked up. */
static const struct rig_entry *longest_rule(const struct rig *rig, uint32_t set, uint32_t class,
					    uint32_t variant, uint8_t protocol, uint16_t port)
{
	uint32_t lengths = (rig->rule_lengths[length_slot(set, class, protocol)] & ~1U) |
			   (rig->rule_lengths[length_slot(set, class, 0)] & 1U);
	const struct rig_entry *entry = NULL;

	while (lengths && !entry) {
		uint32_t longest = 31 - __builtin_clz(lengths), bits = RULE_BITS_CLASS + longest;
		uint16_t masked = port & 0xffffU << (RULE_BITS_PORT - bits);
		struct rule_key key = { bits,
					set,
					class,
					variant,
					.proto = longest ? protocol : 0,
					.port = { masked >> 8, masked & 0xff } };

		entry = entry_find(rig, TABLE_RULES, &key);
		lengths ^= 1U << longest;
	}
	return entry;
}

uint32_t rig_decide(const struct rig *rig, uint32_t set, uint32_t class, uint8_t protocol,
		    uint16_t port)
{
	const struct rig_entry *entry;

	if (set == RULE_SET_NONE)
		return DECISION(VERDICT_ALLOW, 0);
	if (class == CLASS_HOST) {
		entry = longest_rule(rig, set, class, VARIANT_WHOLE, protocol, port);
		return entry ? entry->value : DECISION(VERDICT_ALLOW, 0);
	}
	entry = longest_rule(rig, set, class, VARIANT_WHOLE, protocol, port)
			?: longest_rule(rig, set, CLASS_ANY, VARIANT_WHOLE, protocol, port);
	return entry ? entry->value : DECISION(VERDICT_ISOLATED, 0);
}

uint32_t rig_decide_forwarded(const struct rig *rig, uint32_t set, uint32_t class,
			      enum family family, uint8_t protocol, uint16_t port)
{
	uint32_t variant = family == FAMILY_V4 ? VARIANT_FORWARDED_V4 : VARIANT_FORWARDED_V6;
	const struct rig_entry *entry =
		longest_rule(rig, set, class, variant, protocol, port)
			?: longest_rule(rig, set, CLASS_ANY, variant, protocol, port);

	return entry ? entry->value : rig_decide(rig, set, class, protocol, port);
}

static int rebind(void *owner, const struct policy_binding *binding)
{
	struct rig_pod *pod = owner;

	if (is_dead(pod->rig))
		return -EIO;
	pod->binding = *binding;
	return wrote(pod->rig, TABLE_ENDPOINTS, NULL);
}

int rig_join(struct rig *rig, int slot, const char *namespace, const char *name, const char *uid,
	     char error[POLICY_ERROR_MAX])
{
	struct rig_pod *pod = &rig->pods[slot];
	int err = -EAGAIN;

	*pod = (struct rig_pod){ .rig = rig };
	snprintf(pod->namespace, sizeof(pod->namespace), "%s", namespace);
	snprintf(pod->name, sizeof(pod->name), "%s", name);
	pod->sandbox = (struct policy_sandbox){ .namespace = pod->namespace,
						.name = pod->name,
						.uid = uid,
						.rebind = rebind,
						.owner = pod };
	prefix_addr_at(&rig->pod_ranges[FAMILY_V4], 257 + slot, &pod->sandbox.addr[FAMILY_V4]);
	pod->sandbox.addr[FAMILY_V6] = rig_addr("fd00:244:0:1::");
	pod->sandbox.addr[FAMILY_V6].word[3] = __builtin_bswap32(slot + 1);
	for (int tries = 0; err == -EAGAIN && tries < JOIN_TRIES; tries++) {
		err = policy_join(rig->policies, &pod->sandbox, &pod->member, &pod->binding, error);
		rig_reconcile(rig);
	}
	return err;
}

void rig_leave(struct rig *rig, int slot)
{
	struct policy_member *member = rig->pods[slot].member;

	rig->pods[slot] = (struct rig_pod){};
	policy_leave(rig->policies, member);
	rig_reconcile(rig);
}

void rig_stop(struct rig *rig)
{
	policies_free(take(rig->policies));
	for (enum pod_need need = 0; need < POD_NEED_COUNT; need++)
		store_need_all_pods(rig->store, need, false);
	rig->dies_at = 0;
}

void rig_start(struct rig *rig)
{
	struct policy_tables tables = rig_tables(rig);

	assert_int_equal(
		policies_new(&rig->policies, rig->store, &rig->settings, &tables, rig_waker(rig)),
		0);
	for (struct rig_pod *pod = rig->pods; pod < rig->pods + RIG_PODS; pod++) {
		if (pod->member)
			policy_restore(rig->policies, &pod->sandbox, &pod->binding, &pod->member);
	}
	rig_tick(rig);
}

void rig_rest(struct rig *rig)
{
	for (int i = 0; i < REST_TICKS; i++)
		rig_tick(rig);
}

void rig_apply(struct rig *rig, const char *format, ...)
{
	AUTO(free) char *text = NULL;
	struct parse_error error;
	va_list arguments;

	va_start(arguments, format);
	assert_true(vasprintf(&text, format, arguments) >= 0);
	va_end(arguments);
	if (store_load_text(rig->store, text, &error))
		fail_msg("%s in:\n%s", error.message, text);
	rig_reconcile(rig);
}

void rig_flush(struct rig *rig)
{
	store_flush(rig->store);
	rig_reconcile(rig);
}

void rig_delete(struct rig *rig, enum kube_kind kind, const char *namespace, const char *name)
{
	store_remove(rig->store, kind, namespace, name);
	rig_flush(rig);
}

struct rig *rig_new(void)
{
	struct rig *rig = must(calloc(1, sizeof(*rig)));

	prefix_parse("10.244.0.0/16", &rig->pod_ranges[FAMILY_V4]);
	prefix_parse("fd00:244::/56", &rig->pod_ranges[FAMILY_V6]);
	rig->settings.pod_ranges = rig->pod_ranges;
	rig->settings.pod_range_count = FAMILY_COUNT;
	assert_int_equal(store_new(&rig->store), 0);
	store_mark_synced(rig->store, KUBE_ALL_KINDS);
	rig_start(rig);
	return rig;
}

void rig_empty(struct rig *rig, enum table table)
{
	while (rig->entries[table])
		entry_free(rig, table, rig->entries[table]);
}

void rig_free(struct rig *rig)
{
	rig_stop(rig);
	store_free(rig->store);
	for (enum table table = 0; table < TABLE_COUNT; table++)
		rig_empty(rig, table);
	free(rig);
}
