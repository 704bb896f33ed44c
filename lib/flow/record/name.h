/*
 * What a flow record says in text: who an end is, which policies decided, or a message. Many
 * records share one such name, so it is immutable and has a reference count.
 */
#pragma once

#include "lib/base/util.h"

enum name_kind {
	NAME_WORLD, /* outside the cluster; `name` is what DNS called the address */
	NAME_POD,
	NAME_HOST, /* this node */
	NAME_NODE,
	NAME_SERVICE,
	NAME_POLICIES, /* items: kind, namespace, name and rule index of each in turn */
	NAME_DNS,      /* `name` is the query; items: a type and its data for each answer */
	NAME_HTTP,     /* `name` is the URL; items: enum message_item */
	NAME_TLS,      /* `name` is the server name; items: MESSAGE_VERSION */
};

enum message_item {
	MESSAGE_VERSION, /* "HTTP/1.1" or "TLSv1.3" */
	MESSAGE_METHOD,
};

#define POLICY_ITEMS 4

/* The name of an object has only its first 64 labels. */
#define NAME_LABEL_ITEMS_MAX 128

struct kube_object;

/* No string is NULL, and control characters are escaped in all of them. */
struct flow_name {
	uint32_t references;
	uint32_t history_references; /* those among them from the agent's history */
	uint32_t totals_references;  /* and from the day's totals */
	uint32_t size;		     /* of the one allocation that holds all of it */
	enum name_kind kind;
	uint32_t hash; /* of kind, namespace and name */
	uint32_t namespace_hash;
	uint32_t workload_hash; /* of namespace and workload */
	uint32_t item_count;
	const char *namespace;
	const char *name;
	const char *workload_kind;
	const char *workload;
	const char *items[]; /* of a pod: its labels, as keys and values in turn */
};

/* What to make a name from. A NULL string stands for "". */
struct name_spec {
	enum name_kind kind;
	const char *namespace;
	const char *name;
	const char *workload_kind;
	const char *workload;
	const char *const *items;
	size_t item_count;
};

/* Returns NULL without memory, which every user takes as "no name". */
struct flow_name *flow_name_new(const struct name_spec *spec);

struct flow_name *flow_name_of_http(const char *version, const char *method, const char *url);
struct flow_name *flow_name_of_tls(const char *version, const char *server_name);

/* A name of kind NAME_POD for a pod, or for a node whose labels are to be tested. */
struct flow_name *flow_name_of_object(const struct kube_object *object);

/* Lists the object's labels as keys and values in turn, and returns the number of items. */
size_t flow_name_label_items(const char **items, const struct kube_object *object);

/* NULL if the name is NULL or has no such label. */
const char *flow_name_label(const struct flow_name *name, const char *key);

static inline struct flow_name *flow_name_ref(struct flow_name *name)
{
	if (name)
		name->references++;
	return name;
}

static inline void flow_name_unref(struct flow_name *name)
{
	if (name && --name->references == 0)
		free(name);
}
DEFINE_AUTO(struct flow_name *, flow_name_unref)

static inline enum name_kind flow_name_kind(const struct flow_name *name)
{
	return name ? name->kind : NAME_WORLD;
}
