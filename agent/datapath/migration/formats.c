/* What becomes of each pinned map when a new agent takes it over. */
#include <string.h>

#include "agent/datapath/internal.h"

/* Maps that are not listed have had one layout since format 1. */
static const struct {
	const char *map;
	enum map_role role;
	uint32_t since; /* the MAPS_VERSION that last changed its layout or meaning */
} formats[] = {
	{ "weft_node", ROLE_NODE, 2 },		{ "weft_conns", ROLE_CONNS, 2 },
	{ "weft_usage", ROLE_CONN_INDEX, 2 },	{ "weft_queues", ROLE_CONN_INDEX, 2 },
	{ "weft_tickets", ROLE_CONN_INDEX, 2 }, { "weft_holds", ROLE_CONN_INDEX, 2 },
	{ "weft_sweeper", ROLE_CONN_INDEX, 2 }, { "weft_scratch", ROLE_PRIVATE, 1 },
	{ "weft_old_conns", ROLE_PRIVATE, 2 },	{ "weft_rules", ROLE_BY_AGENT, 2 },
	{ "weft_dns_work", ROLE_PRIVATE, 2 },
};

enum map_role map_role(const struct bpf_map *map)
{
	const char *name = bpf_map__name(map);

	if (bpf_map__is_internal(map))
		return ROLE_PRIVATE;
	for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
		if (strcmp(formats[i].map, name) == 0)
			return formats[i].role;
	return table_is_written_by_agent(name) ? ROLE_BY_AGENT : ROLE_BY_DATAPLANE;
}

uint32_t map_format(const struct bpf_map *map)
{
	for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
		if (strcmp(formats[i].map, bpf_map__name(map)) == 0)
			return formats[i].since;
	return 1;
}

/* Format 1 had report_ticks one field later, and no timeout for unacknowledged data. */
void node_migrate(struct node_state *node)
{
	uint32_t *timeouts = node->timeout_ticks;

	if (node->version != 1)
		return;
	node->report_ticks = timeouts[0];
	memmove(timeouts, timeouts + 1, (TIMEOUT_COUNT - 1) * sizeof(*timeouts));
	timeouts[TIMEOUT_TCP_UNACKNOWLEDGED] = timeouts[TIMEOUT_TCP_OPEN];
}
