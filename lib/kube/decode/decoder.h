/*
 * What the decoders of every kind share. A decoder remembers its first fault and carries on, so
 * readers return a harmless value in place of an error. All of them accept a NULL mapping.
 *
 * Whatever they intern goes on the `held` stack, until an array or the object takes it over.
 * Items arrive zeroed, and are filled member by member so that their padding stays zero.
 */
#pragma once

#include "lib/kube/decode/decode.h"
#include "lib/base/addr.h"

#define WORDS(...) ((const char *const[]){ __VA_ARGS__, NULL })

struct decoder {
	const cJSON *root;
	bool from_file;
	bool knows_every_key; /* so decode_only() applies to an object from the API server too */
	bool out_of_memory;
	bool deny_only; /* the policy's subject is unreadable, so its rules must not allow */
	unsigned int faults;
	char warning[200];	  /* the first about a value that did not stop the decoding */
	struct parse_error error; /* the first */
	const void **held;
	size_t held_count;
};

/* The message is prefixed with the path of `at`. */
void decode_fail(struct decoder *d, const cJSON *at, const char *format, ...) PRINTF(3, 4);

const char *decode_intern(struct decoder *d, const char *text);

/* Holds one more reference to what is interned already. Accepts NULL. */
const void *decode_keep(struct decoder *d, const void *interned);

/* Interns an array, which takes over what was held since `mark`. NULL if it is empty. */
const void *decode_seal(struct decoder *d, size_t mark, const void *items, size_t size);

/* These give NULL for a member that is absent, null or of the wrong type. */
const cJSON *decode_member(struct decoder *d, const cJSON *mapping, const char *key);
const cJSON *decode_mapping(struct decoder *d, const cJSON *mapping, const char *key);
const cJSON *decode_array(struct decoder *d, const cJSON *mapping, const char *key);

/* Each is a fault unless it returns true. */
bool decode_is_mapping(struct decoder *d, const cJSON *value);
bool decode_require(struct decoder *d, const cJSON *mapping, const char *key);

/* In a file, any other key is a fault. */
void decode_only(struct decoder *d, const cJSON *mapping, const char *const *keys);

/* Borrowed from the tree; "" if absent. */
const char *decode_text_of(struct decoder *d, const cJSON *value);
const char *decode_text(struct decoder *d, const cJSON *mapping, const char *key);
/* Interned; "" if absent. */
const char *decode_string(struct decoder *d, const cJSON *mapping, const char *key);

bool decode_bool(struct decoder *d, const cJSON *mapping, const char *key, bool fallback);
/* 0 if absent. */
int decode_int(struct decoder *d, const cJSON *mapping, const char *key, int min, int max);
/* The position among `words`; 0 if absent or "". */
int decode_choice(struct decoder *d, const cJSON *value, const char *const *words);
int decode_enum(struct decoder *d, const cJSON *mapping, const char *key, const char *const *words);
/* The member "protocol"; TCP if absent. */
uint8_t decode_protocol(struct decoder *d, const cJSON *mapping);

/* Fills one item, and says whether to keep it. */
typedef bool decode_item_fn(struct decoder *d, const cJSON *value, void *item);

bool decode_string_item(struct decoder *d, const cJSON *value, void *item);
bool decode_addr_item(struct decoder *d, const cJSON *value, void *item);
bool decode_prefix_item(struct decoder *d, const cJSON *value, void *item);

/*
 * Kubernetes reads 010.001.0.1 as decimal, and allows white space around a source range. This
 * returns an address or a CIDR without either, or else the text as it is.
 */
const char *decode_tidy_address(char out[PREFIX_TEXT_SIZE], const char *text);

/* For fields that the API server does not validate: a bad address is a fault only in a file. */
bool decode_unchecked_addr(struct decoder *d, const cJSON *value, struct ip_addr *out);

/* An array that is built from several places, and then interned. */
struct decode_list {
	size_t item_size;
	size_t mark;
	char *items;
	size_t count;
};

struct decode_list decode_list_start(const struct decoder *d, size_t item_size);
/* Copies an item, whose padding must be zero. */
void decode_list_push(struct decoder *d, struct decode_list *list, const void *item);
void decode_list_add(struct decoder *d, struct decode_list *list, const cJSON *value,
		     decode_item_fn *read);
void decode_list_add_each(struct decoder *d, struct decode_list *list, const cJSON *values,
			  decode_item_fn *read);
/* Sorts, and drops repeats. */
void decode_list_sort(struct decode_list *list, int (*compare)(const void *, const void *));
const void *decode_list_end(struct decoder *d, struct decode_list *list, size_t *count);

/* The whole of that for one member. */
const void *decode_items(struct decoder *d, const cJSON *mapping, const char *key, size_t item_size,
			 decode_item_fn *read, size_t *count);

struct labels decode_labels(struct decoder *d, const cJSON *mapping, const char *key);
/* Adds kubernetes.io/metadata.name, as the API server does. */
struct labels decode_namespace_labels(struct decoder *d, const cJSON *metadata);
/* Keeps only the annotations that Weft reads. */
struct labels decode_annotations(struct decoder *d, const cJSON *metadata);

/* Faulty terms are left out, which selects more. */
struct selector decode_selector(struct decoder *d, const cJSON *mapping, const char *key);
struct selector decode_selector_of(struct decoder *d, const cJSON *value);
/* Ends a list of struct selector_term. */
struct selector decode_selector_end(struct decoder *d, struct decode_list *terms);

/* Checks a DNS name or a pattern of them, and drops its capitals and its final dot. */
bool decode_name_pattern(struct decoder *d, const cJSON *value, enum kube_name_dialect dialect,
			 struct kube_name_pattern *out);

/* One for each kind. `meta` has been read. */
void decode_node(struct decoder *d, struct kube_object *object);
void decode_pod(struct decoder *d, struct kube_object *object);
void decode_lease(struct decoder *d, struct kube_object *object);
void decode_service(struct decoder *d, struct kube_object *object);
void decode_service_cidr(struct decoder *d, struct kube_object *object);
void decode_slice(struct decoder *d, struct kube_object *object);
void decode_egress_policy(struct decoder *d, struct kube_object *object);
void decode_policy(struct decoder *d, struct kube_object *object);
void decode_cilium_policy(struct decoder *d, struct kube_object *object);
void decode_cidr_group(struct decoder *d, struct kube_object *object);
void decode_cluster_policy(struct decoder *d, struct kube_object *object);
