/*
 * The loaded dataplane: its programs, attachments and tables. Closing it leaves everything pinned
 * and attached. Functions return 0 or a negative errno; table calls do not log.
 */
#pragma once

#include <stddef.h>

#include "lib/base/util.h"
#include "weft/events.h"
#include "weft/maps.h"

struct datapath;

enum table {
	TABLE_ENDPOINTS,
	TABLE_ROUTES,
	TABLE_GATEWAYS,
	TABLE_EGRESS,
	TABLE_EXITS,
	TABLE_SHAPERS,
	TABLE_ENCRYPTED,
	TABLE_MACHINES,
	TABLE_JUMBO,
	TABLE_FRONTENDS,
	TABLE_BACKENDS,
	TABLE_SOURCES,
	TABLE_LINKS,
	TABLE_AFFINITY,
	TABLE_SOCKETS,
	TABLE_PEERS,
	TABLE_PREFIXES,
	TABLE_RULES,
	TABLE_PATTERNS,
	TABLE_RESOLVERS,
	TABLE_GRANTS,
	TABLE_NAMES,
	TABLE_STREAMS,
	TABLE_QUERIES,
	TABLE_CONNS,
	TABLE_COUNT,
};

struct datapath_options {
	const char *pin_dir; /* NULL loads a private dataplane that ends with the process */
	uint32_t capacity[TABLE_COUNT]; /* 0 for the default */
	uint32_t omitted; /* enum feature: left out, unless the pinned maps show them in use */
};

int datapath_open(struct datapath **out, const struct datapath_options *options);

/*
 * Loads the programs over the pinned maps, and copies those that a handover would replace. It pins,
 * attaches and writes nothing that the running programs use. The result is only for
 * datapath_migration() and reading datapath_node().
 */
int datapath_rehearse(struct datapath **out, const struct datapath_options *options);

void datapath_close(struct datapath *datapath);
DEFINE_AUTO(struct datapath *, datapath_close)

/*
 * Has the tc programs include features that they were loaded without. A thread loads them again,
 * and until then this returns -EINPROGRESS. The call that returns 0 has put them on every link.
 */
int datapath_include(struct datapath *datapath, uint32_t features);
bool datapath_is_loading(const struct datapath *datapath);
uint32_t datapath_omitted(const struct datapath *datapath);

/*
 * ---- Handover ----
 * If running programs use maps that these cannot share, the datapath opens on standby, with
 * copies of the tables. Until it goes live, packets see nothing that the agent writes, and
 * attaching leaves the running programs in place.
 */

struct datapath_migration {
	const char *reason; /* for the handover; empty if there was none */
	bool must_fill;	    /* the copies are not complete, or the step cannot be undone */
	bool draining;	    /* connections are moving out of an old table */
	uint32_t format;    /* of the maps that are pinned now */
};

bool datapath_is_live(const struct datapath *datapath);
struct datapath_migration datapath_migration(const struct datapath *datapath);

/* Switches every hook to these programs at once, and pins their maps. It logs a failure. */
int datapath_go_live(struct datapath *datapath);

/* ---- The node ---- */

/* The live value: packets see a write at once. It keeps its content across restarts. */
struct node_state *datapath_node(struct datapath *datapath);

/*
 * ---- Commit ----
 * A connection caches its verdict and next hop until the node's generation moves. The datapath
 * notes every write to a table or to the node, and commits them at the end of the loop's turn.
 * That is before any reply that was queued during the turn is sent.
 */

/* Moves the generation if anything has changed. Call it only if the turn's end is too late. */
void datapath_commit(struct datapath *datapath);

/* Has the next commit move the generation anyway, as when a route of the kernel's has changed. */
void datapath_invalidate(struct datapath *datapath);

/* ---- Tables. A full one gives -ENOSPC. ---- */

const char *table_name(enum table table);
uint32_t table_capacity(const struct datapath *datapath, enum table table);

/* Entries held: exact for tables that the agent writes, as of the last sweep for the others. */
uint32_t table_count(const struct datapath *datapath, enum table table);

int table_put(struct datapath *datapath, enum table table, const void *key, const void *value);

/* In a trie this is the longest match. */
int table_get(struct datapath *datapath, enum table table, const void *key, void *value);

/* Succeeds if the key is absent. */
int table_delete(struct datapath *datapath, enum table table, const void *key);

/* Returns 0 to go on. It may change or delete its own entry. */
typedef int table_visit_fn(const void *key, const void *value, void *context);

/* Where a scan of one table has got to. All zeroes is the start. */
struct table_cursor {
	bool started;
	bool trie_key_was_held;
	uint32_t bucket;      /* of a hash table */
	uint32_t trie_key[8]; /* the next one to visit */
	uint32_t visited;     /* entries, since the start */
	uint64_t writes;      /* the table's, at the start */
};

/*
 * Visits the next few hundred entries. Returns 1 if more follow, or else rewinds the cursor and
 * returns 0 or a negative errno, which may be the visitor's. The table may change between calls:
 * an entry that is there throughout is visited at least once.
 */
int table_scan(struct datapath *datapath, enum table table, struct table_cursor *cursor,
	       table_visit_fn *visit, void *context);

/*
 * Visits a whole table, so it is for small ones and for start-up. Stops at, and returns, the first
 * result that is not 0.
 */
int table_each(struct datapath *datapath, enum table table, table_visit_fn *visit, void *context);

/* ---- Connections ---- */

/* The live counts of the connection table. */
const struct conn_usage *datapath_usage(const struct datapath *datapath);

/* Removes what has expired from a slice of the tables. Returns 1 until the pass is complete. */
int datapath_sweep(struct datapath *datapath);

/* Whether the events of another slice might not fit in the ring until more have been read. */
bool datapath_sweep_must_wait(const struct datapath *datapath);

/* ---- Attachments. Attaching again replaces an earlier agent's programs atomically. ---- */

enum attach_point {
	ATTACH_POD,
	ATTACH_UPLINK,
	ATTACH_TUNNEL,
	ATTACH_POINT_COUNT,
};

int datapath_attach(struct datapath *datapath, enum attach_point point, int ifindex);
bool datapath_is_attached(struct datapath *datapath, enum attach_point point, int ifindex);

/* Attaches to every link that has filters of Weft's. On standby it does nothing. */
int datapath_reattach(struct datapath *datapath);

/* Whether a tcx program, or a filter of an earlier priority, runs before Weft's filters. */
bool datapath_is_preceded(int ifindex);

/* Removes Weft's filters from a link, and leaves other owners' alone. */
int datapath_detach(int ifindex);

/* The programs of bandwidth limits: on a limited pod's veth, and on each end of its queue. */
int datapath_attach_shaper(struct datapath *datapath, int ifindex);
int datapath_attach_queue(struct datapath *datapath, int ifindex);
int datapath_detach_shaper(int ifindex);

/* Attaches the host's Service hooks to a cgroup2 directory, for the caller's network namespace. */
int datapath_attach_sockets(struct datapath *datapath, const char *cgroup_dir);
int datapath_detach_sockets(struct datapath *datapath);

/* Counts the cgroup and XDP attachments that had to be created rather than updated. */
unsigned int datapath_links_made(const struct datapath *datapath);

/* Native mode unless generic is set. An error means the driver refused; tc then does the work. */
int datapath_attach_xdp(struct datapath *datapath, int ifindex, bool generic);

/* Succeeds if no XDP program of Weft's is there. Unpinning removes it too. */
int datapath_detach_xdp(struct datapath *datapath, int ifindex);

/* ---- Reports ---- */

/* Summed over the CPUs. */
int datapath_counters(struct datapath *datapath, struct counters *out);

/*
 * Hands up to limit waiting events to the handler, and returns how many. Nothing wakes the reader:
 * call it from a timer. For EVENT_DNS, size covers a struct dns_event as far as its payload goes.
 */
int datapath_read_events(struct datapath *datapath, unsigned int limit,
			 void (*handle)(const struct flow_event *event, size_t size, void *context),
			 void *context);
