/* Labels and annotations, as sorted arrays. */
#include <string.h>

#include "lib/kube/decode/decoder.h"
#include "lib/kube/objects/fields.h"

#define NAME_LABEL "kubernetes.io/metadata.name"

static int compare_labels(const void *a, const void *b)
{
	return strcmp(((const struct label *)a)->key, ((const struct label *)b)->key);
}

static bool read_label(struct decoder *d, const cJSON *value, void *item)
{
	struct label *label = item;

	label->key = decode_intern(d, value->string);
	label->value = decode_intern(d, decode_text_of(d, value));
	return true;
}

static bool read_annotation(struct decoder *d, const cJSON *value, void *item)
{
	return kube_annotation_is_read(value->string) && read_label(d, value, item);
}

static bool read_other_label(struct decoder *d, const cJSON *value, void *item)
{
	return strcmp(value->string, NAME_LABEL) != 0 && read_label(d, value, item);
}

static bool read_name_label(struct decoder *d, const cJSON *metadata, void *item)
{
	struct label *label = item;

	label->key = decode_intern(d, NAME_LABEL);
	label->value = decode_string(d, metadata, "name");
	return true;
}

/* With `name_from`, the name in that metadata becomes a label too. */
static struct labels read_labels(struct decoder *d, const cJSON *mapping, decode_item_fn *read,
				 const cJSON *name_from)
{
	struct decode_list list = decode_list_start(d, sizeof(struct label));
	struct labels labels;

	decode_list_add_each(d, &list, mapping, read);
	if (name_from)
		decode_list_add(d, &list, name_from, read_name_label);
	decode_list_sort(&list, compare_labels);
	labels.items = decode_list_end(d, &list, &labels.count);
	return labels;
}

struct labels decode_labels(struct decoder *d, const cJSON *mapping, const char *key)
{
	return read_labels(d, decode_mapping(d, mapping, key), read_label, NULL);
}

struct labels decode_namespace_labels(struct decoder *d, const cJSON *metadata)
{
	return read_labels(d, decode_mapping(d, metadata, "labels"), read_other_label, metadata);
}

struct labels decode_annotations(struct decoder *d, const cJSON *metadata)
{
	return read_labels(d, decode_mapping(d, metadata, "annotations"), read_annotation, NULL);
}
