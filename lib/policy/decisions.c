#include "lib/policy/decisions.h"

#include <utlist.h>

#include "lib/base/intern.h"
#include "lib/policy/digest.h"
#include "lib/policy/must.h"
#include "weft/policy.h"

/*
 * Flow history outlives policies, so unused ids keep their names until they hold this many in all.
 * Names are counted, and not ids, because one id can name every policy that isolates a pod.
 */
#define RETIRED_REFS_MAX 8192

struct decision {
	struct hash_node node;
	struct decision *prev, *next;
	uint32_t id;
	uint32_t users;
	size_t count;
	struct policy_ref refs[];
};

static struct decision *decision_find(const struct decisions *decisions, uint32_t id)
{
	return hash_find(&decisions->by_id, &id, sizeof(id));
}

static bool decision_names(const struct decision *decision, const struct policy_ref *refs,
			   size_t count)
{
	if (decision->count != count)
		return false;
	for (size_t i = 0; i < count; i++) {
		const struct policy_ref *own = &decision->refs[i];

		if (own->kind != refs[i].kind || own->namespace != refs[i].namespace ||
		    own->name != refs[i].name || own->rule != refs[i].rule)
			return false;
	}
	return true;
}

static void decision_add(struct decisions *decisions, uint32_t id, const struct policy_ref *refs,
			 size_t count)
{
	struct decision *decision = must(calloc(1, sizeof(*decision) + count * sizeof(*refs)));

	decision->id = id;
	decision->users = 1;
	decision->count = count;
	for (size_t i = 0; i < count; i++) {
		decision->refs[i] = refs[i];
		intern_ref(refs[i].namespace);
		intern_ref(refs[i].name);
	}
	hash_add(&decisions->by_id, decision, node, id);
}

static void decision_free(void *context)
{
	struct decision *decision = context;

	for (size_t i = 0; i < decision->count; i++) {
		intern_unref(decision->refs[i].namespace);
		intern_unref(decision->refs[i].name);
	}
	free(decision);
}

uint32_t decisions_get(struct decisions *decisions, const struct policy_ref *refs, size_t count)
{
	uint64_t digest = DIGEST_START;

	for (size_t i = 0; i < count; i++) {
		digest = digest_text(digest_text(digest, refs[i].namespace), refs[i].name);
		digest = digest_number(digest, (uint64_t)refs[i].rule);
	}
	for (;; digest = digest_number(digest, 0)) {
		uint32_t id = DECISION_RULE((uint32_t)digest);
		struct decision *decision = decision_find(decisions, id);

		if (!id || (decision && !decision_names(decision, refs, count)))
			continue;
		if (!decision) {
			decision_add(decisions, id, refs, count);
		} else if (decision->users++ == 0) {
			DL_DELETE(decisions->retired, decision);
			decisions->retired_refs -= count;
		}
		return id;
	}
}

void decisions_put(struct decisions *decisions, uint32_t id)
{
	struct decision *decision = decision_find(decisions, id);

	if (!decision || --decision->users)
		return;
	DL_APPEND(decisions->retired, decision);
	decisions->retired_refs += decision->count;
	while (decisions->retired_refs > RETIRED_REFS_MAX) {
		decision = decisions->retired;
		DL_DELETE(decisions->retired, decision);
		decisions->retired_refs -= decision->count;
		hash_remove(&decisions->by_id, decision);
		decision_free(decision);
	}
}

size_t decisions_refs(const struct decisions *decisions, uint32_t id,
		      const struct policy_ref **refs)
{
	const struct decision *decision = decision_find(decisions, id);

	*refs = decision ? decision->refs : NULL;
	return decision ? decision->count : 0;
}

void decisions_clear(struct decisions *decisions)
{
	hash_clear(&decisions->by_id, decision_free);
	*decisions = (struct decisions){};
}
