/* Keeps the peer classes, and hands the block of each rule set and class to the rule table. */
#include "agent/policy/state.h"
#include "lib/policy/intersect.h"

static struct peer_class *class_by_id(const struct policies *policies, uint32_t id)
{
	return hash_find(&policies->classes_by_id, &id, sizeof(id));
}

/* An inherited set treats a class as it treated the class that those addresses had before. */
static void copy_old_block(const struct policies *policies, const struct installed_set *set,
			   const struct peer_class *class, struct rule_entries *out)
{
	const struct match *inherited = matches_find(&class->matches, policies->inherited);

	if (class == policies->any || class == policies->quarantine || class == policies->host)
		rule_entries_of_class(&set->old_entries, class->id, out);
	else if (inherited && inherited->value != CLASS_ANY)
		rule_entries_of_class(&set->old_entries, inherited->value, out);
}

static void compile_block(const struct policies *policies, const struct installed_set *set,
			  const struct peer_class *class, struct rule_entries *out)
{
	const struct match *pin = set->pin ? matches_find(&class->matches, set->pin) : NULL;
	const struct peer_class *seen_as = pin ? class_by_id(policies, pin->value) : class;

	if (set->inherited)
		copy_old_block(policies, set, class, out);
	else
		rule_set_compile(&set->rules, seen_as->id, &seen_as->matches, out);
	set_names_compile(&set->rules, &set->names, seen_as->id, &seen_as->matches, out);
}

static void compile_bridge_block(const struct policies *policies, const struct installed_set *set,
				 const struct peer_class *class, struct rule_entries *out)
{
	bool is_host = class == policies->host;
	struct class_entries versions[2] = {};

	for (int i = 0; i < 2; i++)
		compile_block(policies, set->bridged[i], class, &versions[i].own);
	if (!versions[0].own.count && !versions[1].own.count)
		return;
	for (int i = 0; i < 2 && !is_host; i++)
		compile_block(policies, set->bridged[i], policies->any, &versions[i].fallback);
	entries_intersect(versions, DECISION(is_host ? VERDICT_ALLOW : VERDICT_ISOLATED, 0), out);
	for (int i = 0; i < 2; i++) {
		free(versions[i].own.items);
		free(versions[i].fallback.items);
	}
}

int block_reserve(struct policies *policies, const struct installed_set *set,
		  const struct peer_class *class)
{
	struct rule_entries entries = {};
	int error;

	if (rule_table_is_reserved(&policies->rule_table, set->id, class->id))
		return 0;
	if (set->bridged[0])
		compile_bridge_block(policies, set, class, &entries);
	else
		compile_block(policies, set, class, &entries);
	error = rule_table_reserve(&policies->rule_table, set->id, class->id, entries);
	return error ? table_refused(policies, TABLE_RULES, error) : 0;
}

int block_write(struct policies *policies, const struct installed_set *set,
		const struct peer_class *class, uint64_t deadline_ns)
{
	int result = block_reserve(policies, set, class);

	if (result)
		return result;
	result = rule_table_write(&policies->rule_table, set->id, class->id, deadline_ns);
	return result < 0 ? table_refused(policies, TABLE_RULES, result) : result;
}

static struct hash_key matches_key(const struct matches *matches)
{
	return (struct hash_key){ matches->items, matches->count * sizeof(*matches->items) };
}

static struct hash_key class_key(const void *class)
{
	return matches_key(&((const struct peer_class *)class)->matches);
}

struct peer_class *class_new(struct policies *policies, uint32_t id, const struct matches *matches)
{
	struct peer_class *class = must(calloc(1, sizeof(*class)));

	class->id = id;
	for (size_t i = 0; i < matches->count; i++) {
		must_push(&class->matches, matches->items[i]);
		matches->items[i].selector->references++;
	}
	if (matches->count)
		hash_add_by(&policies->classes_by_matches, class, by_matches, class_key);
	hash_add(&policies->classes_by_id, class, by_id, id);
	DL_APPEND(policies->classes, class);
	return class;
}

void class_free(struct policies *policies, struct peer_class *class)
{
	for (struct installed_set *set = policies->sets; set; set = set->next) {
		rule_table_release(&policies->rule_table, set->id, class->id);
		if (set->last_class == class)
			set->last_class = class->prev;
	}
	if (class->matches.count)
		hash_remove(&policies->classes_by_matches, class);
	hash_remove(&policies->classes_by_id, class);
	DL_DELETE(policies->classes, class);
	for (size_t i = 0; i < class->matches.count; i++)
		peer_selector_put(&policies->classifier.selectors,
				  class->matches.items[i].selector);
	free(class->matches.items);
	free(class);
}

void class_put(struct policies *policies, struct peer_class *class)
{
	class->users--;
	class->idle_epoch = policies->garbage.epoch;
}

/* A set that is not complete comes to the class by itself, since classes are appended. */
int class_finish(struct policies *policies, uint64_t deadline_ns)
{
	if (!policies->new_class)
		return RECONCILE_DONE;
	for (const struct installed_set *set; (set = policies->new_class_next_set);) {
		int result = RECONCILE_DONE;

		if (set->state == SET_COMPLETE)
			result = block_write(policies, set, policies->new_class, deadline_ns);
		if (result < 0)
			class_free(policies, take(policies->new_class));
		if (result)
			return result;
		policies->new_class_next_set = set->next;
		if (set->next && deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	take(policies->new_class)->idle_epoch = policies->garbage.epoch;
	return RECONCILE_DONE;
}

int class_for(struct policies *policies, const struct matches *matches, uint64_t deadline_ns,
	      struct peer_class **out)
{
	struct hash_key key = matches_key(matches);
	struct peer_class *class =
		matches->count ? hash_find(&policies->classes_by_matches, key.data, key.size)
			       : policies->any;
	int result = RECONCILE_DONE;

	if (!class) {
		uint64_t digest = matches_digest(matches);

		/* Classes are written one at a time. A failure of the last is not this one's. */
		if (class_finish(policies, deadline_ns) == RECONCILE_MORE)
			return RECONCILE_MORE;
		while (class_by_id(policies, (uint32_t)digest))
			digest = digest_number(digest, 0);
		class = policies->new_class = class_new(policies, (uint32_t)digest, matches);
		policies->new_class_next_set = policies->sets;
	}
	if (class == policies->new_class)
		result = class_finish(policies, deadline_ns);
	if (result == RECONCILE_DONE)
		*out = class;
	return result;
}
