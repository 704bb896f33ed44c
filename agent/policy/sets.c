/* Takes rule sets from the compiler into the kernel, and keeps count of the selectors they use. */
#include "agent/policy/state.h"

static void selector_queue(struct policies *policies, struct peer_selector *selector)
{
	selector->references++;
	must_push(&policies->unscanned, selector);
}

static void selector_release(struct policies *policies, struct peer_selector *selector)
{
	if (--selector->users == 0)
		selector_queue(policies, selector);
}

struct installed_set *set_by_id(const struct policies *policies, uint32_t id)
{
	struct installed_set *set;

	DL_SEARCH_SCALAR(policies->sets, set, id, id);
	return set;
}

static uint32_t unused_id(const struct policies *policies, uint64_t digest)
{
	while ((uint32_t)digest == RULE_SET_NONE || set_by_id(policies, (uint32_t)digest))
		digest = digest_number(digest, 0);
	return (uint32_t)digest;
}

static struct installed_set *set_new(struct policies *policies, uint32_t id)
{
	struct installed_set *set = must(calloc(1, sizeof(*set)));

	set->id = id;
	DL_APPEND(policies->sets, set);
	return set;
}

static struct installed_set *set_find(const struct policies *policies, const struct rule_set *rules)
{
	struct installed_set *set = policies->sets;

	while (set && (set->pin || set->lacks_blocks || !rule_set_equal(&set->rules, rules)))
		set = set->next;
	return set;
}

struct installed_set *set_for(struct policies *policies, const struct policy_settings *settings,
			      const struct ip_owner *subject, enum direction direction)
{
	struct hash_index *selectors = &policies->classifier.selectors;
	struct rule_set rules = rule_set_select(policies->store, settings, subject, direction);
	struct installed_set *set = rules.policies.count ? set_find(policies, &rules) : NULL;
	struct set_names names;
	uint64_t digest;

	if (set || !rules.policies.count) {
		rule_set_clear(&rules, selectors, &policies->decisions);
		return set;
	}
	rule_set_build(&rules, selectors, &policies->decisions);
	names = set_names_of(&rules, policies->settings.name_salt);
	digest = names.flags ? digest_number(rules.digest, names.digest) : rules.digest;
	set = set_new(policies, unused_id(policies, digest));
	set->rules = rules;
	set->names = names;
	automaton_get(policies, names.automaton);
	return set;
}

struct installed_set *set_inherit(struct policies *policies, uint32_t id)
{
	struct installed_set *set = set_new(policies, id);

	set->inherited = true;
	policies->inherited->references++;
	must_push(&set->rules.selectors, policies->inherited);
	rule_table_copy_set(&policies->rule_table, id, &set->old_entries);
	/* Quarantine has entries only where a Deny or Pass rule has a selector. */
	for (size_t i = 0; i < set->old_entries.count; i++)
		policies->inherited->restricts |=
			set->old_entries.items[i].key.peer_class == CLASS_QUARANTINE;
	for (size_t i = 0; i < set->old_entries.count; i++) {
		if (set->old_entries.items[i].key.variant == VARIANT_AUTOMATON)
			set->names.automaton = set->old_entries.items[i].decision;
	}
	automaton_get(policies, set->names.automaton);
	return set;
}

void set_assign(struct policies *policies, struct installed_set **slot, struct installed_set *set)
{
	if (set)
		set->users++;
	if (*slot) {
		(*slot)->users--;
		(*slot)->idle_epoch = policies->garbage.epoch;
	}
	*slot = set;
}

struct installed_set *set_bridge(struct policies *policies, struct installed_set *from,
				 struct installed_set *to)
{
	struct installed_set *set;

	DL_FOREACH(policies->sets, set) {
		if (set->users && set->bridged[0] == from && set->bridged[1] == to)
			return set;
	}
	set = set_new(
		policies,
		unused_id(policies, digest_number(digest_number(DIGEST_START, from->id), to->id)));
	set_assign(policies, &set->bridged[0], from);
	set_assign(policies, &set->bridged[1], to);
	set->state = SET_RESERVING;
	return set;
}

void set_free(struct policies *policies, struct installed_set *set)
{
	for (size_t i = 0; set->state != SET_NEW && i < set->rules.selectors.count; i++)
		selector_release(policies, set->rules.selectors.items[i]);
	set_unpin(policies, set);
	automaton_put(policies, set->names.automaton);
	set_assign(policies, &set->bridged[0], NULL);
	set_assign(policies, &set->bridged[1], NULL);
	rule_table_release_set(&policies->rule_table, set->id);
	if (policies->new_class_next_set == set)
		policies->new_class_next_set = set->next;
	DL_DELETE(policies->sets, set);
	rule_set_clear(&set->rules, &policies->classifier.selectors, &policies->decisions);
	free(set->old_entries.items);
	free(set);
}

void sets_free_abandoned(struct policies *policies)
{
	struct installed_set *set, *next;

	DL_FOREACH_SAFE(policies->sets, set, next) {
		if (!set->users && (set->state == SET_NEW || set->state == SET_FAILED))
			set_free(policies, set);
	}
}

bool set_lacks_pods(const struct policies *policies, const struct installed_set *set)
{
	return set && set->rules.selects_pods && !store_has_all_pods(policies->store);
}

/* ---- Writing ---- */

void set_start(struct policies *policies, struct installed_set *set)
{
	if (set->state != SET_NEW)
		return;
	set->state = SET_SCANNING;
	for (size_t i = 0; i < set->rules.selectors.count; i++) {
		struct peer_selector *selector = set->rules.selectors.items[i];

		selector->users++;
		if (!selector->ready)
			selector_queue(policies, selector);
	}
}

static void set_fail(struct installed_set *set, struct failure failure)
{
	set->state = SET_FAILED;
	set->failure = failure;
}

void sets_end_scan(struct policies *policies)
{
	for (struct installed_set *set = policies->sets; set; set = set->next) {
		if (set->state != SET_SCANNING)
			continue;
		set->state = SET_RESERVING;
		for (size_t i = 0; i < set->rules.selectors.count; i++) {
			if (!set->rules.selectors.items[i]->ready)
				set_fail(set, policies->peer_failure);
		}
	}
}

static bool is_unfinished(const struct installed_set *set)
{
	return set->state == SET_RESERVING || set->state == SET_WRITING;
}

/* Reserves or writes one block, or moves on to the next state. */
static void set_advance(struct policies *policies, struct installed_set *set, uint64_t deadline_ns)
{
	struct peer_class *class = set->last_class ? set->last_class->next : policies->classes;
	int result = automaton_write(policies, set, deadline_ns);

	if (result < 0)
		set_fail(set, policies->failure);
	if (result)
		return;
	if (!class) {
		set->last_class = NULL;
		set->state++;
		return;
	}
	if (set->state == SET_RESERVING)
		result = block_reserve(policies, set, class);
	else
		result = block_write(policies, set, class, deadline_ns);
	if (result < 0)
		set_fail(set, policies->failure);
	else if (result == RECONCILE_DONE)
		set->last_class = class;
}

/* The set that has had the least time goes first, so a small one never waits for a large one. */
static struct installed_set *next_to_write(const struct policies *policies)
{
	struct installed_set *best = NULL;

	for (struct installed_set *set = policies->sets; set; set = set->next) {
		if (set->users && is_unfinished(set) && (!best || set->slices < best->slices))
			best = set;
	}
	return best && best->slices && policies->joining ? NULL : best;
}

int sets_write(struct policies *policies, uint64_t deadline_ns)
{
	for (struct installed_set *set; (set = next_to_write(policies));) {
		set->slices++;
		while (is_unfinished(set)) {
			set_advance(policies, set, deadline_ns);
			if (deadline_passed(deadline_ns))
				return RECONCILE_MORE;
		}
	}
	return RECONCILE_DONE;
}

/* ---- Pins ---- */

struct match set_pin(struct policies *policies, struct installed_set *set, struct peer_class *class)
{
	if (!set->pin) {
		struct peer_selector_key key = {
			.kind = SELECT_PINNED,
			.pin = (uint64_t)set->id << 32 | policies->pins_made++,
		};

		set->pin = peer_selector_get(&policies->classifier.selectors, &key);
		set->pin->users = 1;
		set->pin->active = set->pin->ready = true;
		policies->pins++;
	}
	class->users++;
	must_push(&set->pinned_classes, class);
	return (struct match){ set->pin, class->id };
}

void set_unpin(struct policies *policies, struct installed_set *set)
{
	if (!set->pin)
		return;
	selector_release(policies, set->pin);
	peer_selector_put(&policies->classifier.selectors, take(set->pin));
	policies->pins--;
	while (set->pinned_classes.count)
		class_put(policies, set->pinned_classes.items[--set->pinned_classes.count]);
	free(take(set->pinned_classes.items));
}
