#include "lib/flow/history/history.h"

#include <errno.h>

/*
 * Millions of old records may share a few names, and forgetting them frees none of the budget for
 * names. So that one addition stays quick, that budget is then exceeded until later ones catch up.
 */
#define FORGOTTEN_AT_ONCE_MAX 512

int history_init(struct history *history, size_t budget)
{
	*history = (struct history){ .name_budget = budget / 4 };
	history->capacity = (budget - history->name_budget) / sizeof(struct flow);
	history->ring = calloc(history->capacity, sizeof(struct flow));
	return history->ring ? 0 : -ENOMEM;
}

static struct flow *slot_of(const struct history *history, uint64_t number)
{
	size_t back = history->next - number;

	if (back > history->next_slot)
		return &history->ring[history->next_slot + history->capacity - back];
	return &history->ring[history->next_slot - back];
}

static void forget_oldest(struct history *history)
{
	struct flow *flow = slot_of(history, history->first++);

	for (size_t i = 0; i < FLOW_SLOTS; i++) {
		struct flow_name *name = flow->names[i];

		if (name && --name->history_references == 0)
			history->name_bytes -= name->size;
		flow_name_unref(name);
	}
}

void history_destroy(struct history *history)
{
	while (history->first < history->next)
		forget_oldest(history);
	free(take(history->ring));
}

void history_add(struct history *history, const struct flow *flow)
{
	for (size_t i = 0; i < FLOW_SLOTS; i++)
		if (flow->names[i] && flow->names[i]->history_references++ == 0)
			history->name_bytes += flow->names[i]->size;
	if (history->next - history->first == history->capacity)
		forget_oldest(history);
	for (size_t i = 0; i < FORGOTTEN_AT_ONCE_MAX; i++) {
		if (history->name_bytes <= history->name_budget || history->first == history->next)
			break;
		forget_oldest(history);
	}

	history->ring[history->next_slot] = *flow;
	history->next++;
	if (++history->next_slot == history->capacity)
		history->next_slot = 0;
}

const struct flow *history_get(const struct history *history, uint64_t number)
{
	return number >= history->first && number < history->next ? slot_of(history, number) : NULL;
}
