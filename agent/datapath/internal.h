/* What the files behind datapath.h share. */
#pragma once

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <limits.h>

#include "agent/datapath/datapath.h"
#include "lib/base/hash_index.h"
#include "weft/link.h"

#define TC_PROGRAM "weft_tc"

#define TRIE_KEY_SHARDS 32

#define MAP_PREFIX "weft_"
#define OLD_CONNS_PIN "weft_conns_old"

struct loader;
struct sweep;

struct table_state {
	int fd; /* of a loaded table, the object owns it */
	uint32_t type;
	uint32_t key_size;
	uint32_t value_size;
	uint32_t capacity;
	uint32_t count;
	uint64_t writes; /* by this agent */
	bool is_trie;

	/*
	 * The keys of a trie, because the kernel cannot look up an exact one. They are split over
	 * several hash tables so that none takes long to grow.
	 */
	struct hash_index trie_keys[TRIE_KEY_SHARDS];
};

/*
 * 0 for a table that this release cannot drain. The size tells the format even when weft_node,
 * which records it, has been lost.
 */
static inline uint32_t conns_format(const struct table_state *conns)
{
	if (conns->key_size != sizeof(struct conn_key))
		return 0;
	if (conns->value_size == CONN_V1_SIZE)
		return 1;
	return conns->value_size == sizeof(struct conn_value) ? 2 : 0;
}

struct handover {
	bool pending;
	bool must_fill;
	bool interrupted; /* an earlier agent was killed during one */
	char reason[96];
	char *cgroup_dir;	/* where the socket hooks are to be attached */
	struct node_state node; /* as it was pinned; zeroes if it was not */
};

struct datapath {
	struct bpf_object *object;
	char *pin_dir; /* NULL for a private dataplane */
	bool rehearsal;
	uint32_t omitted;      /* enum feature */
	struct loader *reload; /* while datapath_include() is under way */
	int reloaded_fd; /* the tc program that it has loaded in place of the object's, or -1 */
	bool must_reattach;
	struct node_state *node;
	struct node_state committed_node; /* as of the last commit */
	bool uncommitted;
	struct conn_usage *usage;
	struct name_settings *name_settings;
	struct table_state tables[TABLE_COUNT];
	struct handover handover;
	struct table_state old_conns; /* being drained, unless its fd is -1 */
	unsigned int drain_passes;
	struct ring_buffer *ring;
	struct sweep *sweep;
	unsigned int unread_ends; /* at most this many events of the sweep are in the ring */
	unsigned int links_made;

	/* Links of a private dataplane, which has nowhere to pin them. */
	int *link_fds;
	size_t link_count;

	/* For the length of datapath_read_events(). */
	void (*handle)(const struct flow_event *event, size_t size, void *context);
	void *context;
	unsigned int events_left;
};

/* Moves the generation, so that every connection consults the tables again. */
void datapath_advance(struct datapath *datapath);

/* ---- object.c ---- */

/* Opens the embedded object without loading it. */
int object_open(struct bpf_object **out);

/* Gives back the memory that only opening and loading needed. */
void object_release_memory(void);

/* Tells an opened object which features to leave out, and about a table that is to be drained. */
int object_configure(struct bpf_object *object, const struct datapath *datapath, uint32_t omitted);

/*
 * libbpf warns of things that callers expect, such as an existing qdisc, so its warnings are logged
 * at debug level unless this is set.
 */
void object_show_warnings(bool show);

/* Each gives a negative errno for a name that the object lacks. */
int object_map_fd(const struct datapath *datapath, const char *name);
int object_program_fd(const struct datapath *datapath, const char *name);

/* ---- load.c ---- */

/* Loads the object, over the maps that are pinned if there are any. */
int datapath_load(struct datapath *datapath, const struct datapath_options *options);

/* Waits for the thread of datapath_include(), and discards its work. */
void reload_cancel(struct datapath *datapath);

/* ---- table.c ---- */

/* The map of a table: "weft_rules". */
const char *table_map_name(enum table table);

bool table_is_written_by_agent(const char *map_name);

/* Finds the loaded maps, and counts what they hold. */
int tables_open(struct datapath *datapath);
void tables_close(struct datapath *datapath);

/* As table_scan() and table_each(), for any hash table or trie. */
int map_scan(const struct table_state *map, struct table_cursor *cursor, table_visit_fn *visit,
	     void *context);
int map_each(const struct table_state *map, table_visit_fn *visit, void *context);

/* ---- events.c ---- */

int events_open(struct datapath *datapath);

/* ---- attach.c ---- */

/* The names of the filters, which `tc filter show` prints. */
extern const char *const hook_names[HOOK_END];

int filters_attach(struct datapath *datapath, enum attach_point point, int ifindex,
		   uint32_t handle);
int filters_detach(int ifindex, uint32_t handle);

uint32_t program_id(int fd); /* 0 if it cannot be read */

/* Whether the link has a filter with the handle FILTER_USUAL in either direction. */
bool filters_exist(int ifindex);

/* ---- migration/formats.c ---- */

/* What a handover does with a map. */
enum map_role {
	ROLE_PRIVATE,	   /* never pinned */
	ROLE_NODE,	   /* made anew, from the old value */
	ROLE_BY_AGENT,	   /* made anew, as a copy unless its layout has changed */
	ROLE_BY_DATAPLANE, /* shared, or copied if its size has changed */
	ROLE_CONNS,	   /* shared, or drained if its size or layout has changed */
	ROLE_CONN_INDEX,   /* shared or made anew along with the connection table */
};

enum map_role map_role(const struct bpf_map *map);

/* The oldest MAPS_VERSION whose map of this name can be used as it is. */
uint32_t map_format(const struct bpf_map *map);

void node_migrate(struct node_state *node);

/* ---- migration/pins.c ---- */

/* Sets out->fd, to -1 if there is no such pin. It logs a failure. */
int pin_open(const struct datapath *datapath, const char *name, struct table_state *out);
int pin_remove(const struct datapath *datapath, const char *name);

static inline void pin_close(struct table_state *pin)
{
	auto_close(&pin->fd);
	pin->fd = -1;
}

#define auto_pin_close pin_close

/* Gives zeroes if weft_node is not pinned, and refuses a newer format. It logs a failure. */
int pins_read_node(const struct datapath *datapath, struct node_state *out);

/* Completes or discards the pins of an interrupted handover. Returns 1 if there was one. */
int pins_recover(const struct datapath *datapath);

/* The steps of a handover, in order. Once the second has succeeded, it cannot be undone. */
int pins_begin(const struct datapath *datapath);
int pins_commit(const struct datapath *datapath);
int pins_promote(const struct datapath *datapath);
int pins_finish(const struct datapath *datapath);

/* ---- migration/inherit.c and handover.c, in the order of use. Each logs its failure. ---- */

/* Reads what is pinned, and decides the tables' sizes. */
int inherit_begin(struct datapath *datapath);

/* Makes the object use the pinned maps that it can, and notes whether a handover is needed. */
int inherit_maps(struct datapath *datapath);

/* Fills the new maps of one role from those that they replace. */
int inherit_entries(const struct datapath *datapath, enum map_role role);

/* Finishes an interrupted handover, or goes live at once if no programs are running. */
int handover_prepare(struct datapath *datapath);
