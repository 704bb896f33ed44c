/*
 * The relay's copy of one kind: each object as the text that agents are sent, and the latest
 * changes. It does no I/O. A change that leaves an object's text as it was is no change.
 */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/kube/watch/reflector.h"

#define HISTORY_CHANGES_MAX 65536
#define HISTORY_BYTES_MAX (32u << 20)

/* One version of an object. Other threads may read its version, key and text. */
struct record {
	struct hash_node by_key;
	struct record *prev, *next; /* among the pods of its node */
	uint64_t version;
	uint32_t references;
	uint32_t size;
	const char *node; /* a Pod's, interned; else "" */
	const char *text; /* all of the JSON that follows RECORD_OPENING */
	char key[];	  /* NAMESPACE/NAME */
};

/* The version is kept apart, so that two versions' texts can be compared. */
#define RECORD_OPENING "{\"metadata\":{\"resourceVersion\":\"%" PRIu64 "\","

struct change {
	const char *type; /* of its event */
	struct record *record;
};

/* Set the first member, and zero the rest. */
struct cache {
	enum kube_kind kind;
	struct hash_index records;
	struct hash_index nodes;

	/* Changes are numbered in order. The history has those from `first` up to `next`. */
	struct change *history;
	uint64_t first, next;
	size_t history_bytes;
	uint64_t forgotten_version; /* of the newest change that it has dropped */
};

/* Forgets everything, and skips a number so that nothing from before is taken to be current. */
void cache_clear(struct cache *cache);

/* Takes an object that has been cut down to the fields that Weft reads, and changes `json`. */
int cache_take(struct cache *cache, enum reflector_change change, cJSON *json);

const struct change *cache_change(const struct cache *cache, uint64_t number);

/* The number of the first change that is newer than this version. */
uint64_t cache_find_after(const struct cache *cache, uint64_t version);

/* The first of the pods that `next` links. */
struct record *cache_pods_on(const struct cache *cache, const char *node);

struct record *record_ref(struct record *record);
void record_unref(struct record *record);
DEFINE_AUTO(struct record *, record_unref)
