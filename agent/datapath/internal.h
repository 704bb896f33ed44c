/* What the files behind datapath.h share. */
#pragma once

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <limits.h>

#include "agent/datapath/datapath.h"

#define PIPELINE_DIRECTIONS 2 /* ingress, then egress */

struct trie_key;
struct sweep;

struct table_state {
	int fd; /* the object owns it */
	uint32_t key_size;
	uint32_t value_size;
	uint32_t capacity;
	uint32_t count;
	bool is_trie;
	struct trie_key *keys; /* of a trie, which cannot be asked for an exact key */
};

struct datapath {
	struct bpf_object *object;
	int pipeline_fds[ATTACH_POINT_COUNT][PIPELINE_DIRECTIONS]; /* -1 unless loaded apart */
	char *pin_dir; /* NULL for a private dataplane */
	struct node_state *node;
	struct table_state tables[TABLE_COUNT];
	struct ring_buffer *ring;
	struct sweep *sweep;
	unsigned int links_made;

	/* Links of a private dataplane, which has nowhere to pin them. */
	int *link_fds;
	size_t link_count;

	/* For the length of datapath_read_events(). */
	void (*handle)(const struct flow_event *event, size_t size, void *context);
	void *context;
	unsigned int events_left;
};

/* Opens the embedded object without loading it. */
int object_open(struct bpf_object **out);

/* Loads it, over the maps that are pinned if there are any. */
int object_load(struct datapath *datapath, const struct datapath_options *options);

/* Each gives a negative errno for a name that the object lacks. */
int object_map_fd(const struct datapath *datapath, const char *name);
int object_program_fd(const struct datapath *datapath, const char *name);

extern const char *const pipeline_names[ATTACH_POINT_COUNT][PIPELINE_DIRECTIONS];

/* One leaves the tc hooks' programs out of the object's load, and the other loads them after it. */
void pipelines_defer(struct datapath *datapath);
int pipelines_load(struct datapath *datapath);

/* The map of a table: "weft_rules". */
const char *table_map_name(enum table table);

/* Finds the loaded maps, and counts what they hold. */
int tables_open(struct datapath *datapath);
void tables_close(struct datapath *datapath);

/* Visits any map that has keys. The visitor may delete its own. */
int map_each(const struct table_state *map,
	     int (*visit)(const void *key, const void *value, void *context), void *context);

int events_open(struct datapath *datapath);
void sweep_free(struct sweep *sweep);
