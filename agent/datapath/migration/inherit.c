/*
 * Which pinned maps a new agent uses as they are. If it can use them all, its programs simply
 * replace the running ones. Otherwise there is a handover, until which the running programs keep
 * their maps to themselves: the new ones get copies of what the agent writes.
 */
#include <errno.h>
#include <stdio.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"

enum pin_fit {
	PIN_FITS,
	PIN_RESIZED,
	PIN_OUTDATED,
	PIN_MISSING,
};

static bool has_layout_of(const struct table_state *pin, const struct bpf_map *map)
{
	return pin->type == bpf_map__type(map) && pin->key_size == bpf_map__key_size(map) &&
	       pin->value_size == bpf_map__value_size(map);
}

static enum pin_fit pin_fit(const struct datapath *datapath, const struct table_state *pin,
			    const struct bpf_map *map)
{
	uint32_t format = datapath->handover.node.version;

	if (pin->fd < 0)
		return PIN_MISSING;
	if (!has_layout_of(pin, map) || (format && format < map_format(map)))
		return PIN_OUTDATED;
	return pin->capacity == bpf_map__max_entries(map) ? PIN_FITS : PIN_RESIZED;
}

static int count_entry(const void *key, const void *value, void *context)
{
	++*(uint32_t *)context;
	return 0;
}

/* The phase is in the same place in every format. */
static int count_established(const void *key, const void *value, void *context)
{
	uint8_t phase = ((const uint8_t *)value)[offsetof(struct conn_value, phase)];

	*(uint32_t *)context += phase > PHASE_ANSWERED && phase != PHASE_CLOSED;
	return 0;
}

/* A table keeps its size if the new one would lose something. */
static int choose_size(struct datapath *datapath, struct bpf_map *map)
{
	AUTO(pin_close) struct table_state pin;
	int error = pin_open(datapath, bpf_map__name(map), &pin);
	bool is_conns = map_role(map) == ROLE_CONNS;
	uint32_t wanted = bpf_map__max_entries(map), count = 0;
	const char *reason = "it holds more than that";

	if (error || pin.fd < 0 || pin.capacity == wanted ||
	    (is_conns ? !conns_format(&pin) : !has_layout_of(&pin, map)))
		return error;
	if (is_conns && datapath->old_conns.fd >= 0)
		reason = "its last change of size is still under way";
	else if (wanted > pin.capacity ||
		 (!map_each(&pin, is_conns ? count_established : count_entry, &count) &&
		  count <= wanted))
		return 0;
	log_warn("%s keeps room for %u entries instead of %u until the agent restarts, because %s",
		 bpf_map__name(map), pin.capacity, wanted, reason);
	return bpf_map__set_max_entries(map, pin.capacity);
}

int inherit_begin(struct datapath *datapath)
{
	int error = datapath->rehearsal ? 0 : pins_recover(datapath);
	struct bpf_map *map;

	datapath->handover.interrupted = error > 0;
	if (error >= 0)
		error = pins_read_node(datapath, &datapath->handover.node);
	if (!error)
		error = pin_open(datapath, OLD_CONNS_PIN, &datapath->old_conns);
	for (enum table table = 0; !error && table < TABLE_COUNT; table++) {
		map = bpf_object__find_map_by_name(datapath->object, table_map_name(table));
		error = choose_size(datapath, map);
	}
	return error;
}

/* Unless only sizes change, the handover must wait until the agent has filled the new tables. */
static void note_mismatch(struct handover *handover, const struct bpf_map *map, enum pin_fit fit)
{
	bool to_fill = fit != PIN_RESIZED;
	const char *name = bpf_map__name(map);

	if (handover->pending && (handover->must_fill || !to_fill))
		return;
	handover->pending = true;
	handover->must_fill = to_fill;
	if (handover->node.version && handover->node.version < MAPS_VERSION)
		snprintf(handover->reason, sizeof(handover->reason),
			 "the pinned maps have format %u", handover->node.version);
	else
		snprintf(handover->reason, sizeof(handover->reason), "%s %s", name,
			 fit == PIN_MISSING   ? "is missing"
			 : fit == PIN_RESIZED ? "changes size"
					      : "has another layout");
}

/* Sets *new_conntrack if the connection table and its index have to be made anew. */
static int find_mismatches(struct datapath *datapath, bool *new_conntrack)
{
	struct bpf_map *map;

	bpf_object__for_each_map(map, datapath->object) {
		AUTO(pin_close) struct table_state pin = { .fd = -1 };
		enum map_role role = map_role(map);
		enum pin_fit fit;
		int error;

		if (role == ROLE_PRIVATE)
			continue;
		error = pin_open(datapath, bpf_map__name(map), &pin);
		if (error)
			return error;
		fit = pin_fit(datapath, &pin, map);
		if (fit == PIN_FITS)
			continue;
		note_mismatch(&datapath->handover, map, fit);
		*new_conntrack |= role == ROLE_CONNS || role == ROLE_CONN_INDEX;
	}
	return 0;
}

static int adopt_map(struct datapath *datapath, struct bpf_map *map, bool new_conntrack)
{
	AUTO(pin_close) struct table_state pin;
	int error = pin_open(datapath, bpf_map__name(map), &pin);
	enum map_role role = map_role(map);

	if (error || pin.fd < 0)
		return error;
	if (role == ROLE_CONNS && new_conntrack && datapath->old_conns.fd < 0) {
		datapath->old_conns = pin;
		pin.fd = -1;
		return 0;
	}
	if (pin_fit(datapath, &pin, map) != PIN_FITS) {
		return role == ROLE_CONNS ? fail(-EPROTO,
						 "%s cannot replace two tables at once: "
						 "run the release that made them",
						 bpf_map__name(map))
					  : 0;
	}
	if (role == ROLE_CONN_INDEX
		    ? new_conntrack
		    : datapath->handover.pending && (role == ROLE_NODE || role == ROLE_BY_AGENT))
		return 0;
	error = bpf_map__reuse_fd(map, pin.fd);
	return error ? fail_errno(error, "cannot take over %s", bpf_map__name(map)) : 0;
}

int inherit_maps(struct datapath *datapath)
{
	bool new_conntrack = false;
	int error = find_mismatches(datapath, &new_conntrack);
	struct bpf_map *map;

	bpf_object__for_each_map(map, datapath->object) {
		if (!error && map_role(map) != ROLE_PRIVATE)
			error = adopt_map(datapath, map, new_conntrack);
	}
	if (!error && datapath->old_conns.fd >= 0 && !conns_format(&datapath->old_conns))
		return fail(-EPROTO, "the connection table in %s has an unknown layout",
			    datapath->pin_dir);
	return error;
}

/* An entry that the new table already has is newer than this one, so it stays. */
static int copy_entry(const void *key, const void *value, void *context)
{
	int error = bpf_map_update_elem(*(int *)context, key, value, BPF_NOEXIST);

	return error == -EEXIST || error == -E2BIG ? 0 : error;
}

int inherit_entries(const struct datapath *datapath, enum map_role role)
{
	struct bpf_map *map;

	bpf_object__for_each_map(map, datapath->object) {
		AUTO(pin_close) struct table_state pin = { .fd = -1 };
		int error, fd = bpf_map__fd(map);
		enum pin_fit fit;

		if (map_role(map) != role)
			continue;
		error = pin_open(datapath, bpf_map__name(map), &pin);
		if (error)
			return error;
		fit = pin_fit(datapath, &pin, map);
		if (fit == PIN_RESIZED || (fit == PIN_FITS && role == ROLE_BY_AGENT))
			error = map_each(&pin, copy_entry, &fd);
		if (error)
			return fail_errno(error, "cannot copy %s", bpf_map__name(map));
	}
	return 0;
}
