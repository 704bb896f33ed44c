/* The metadata of every kind, and the making of an object. */
#include <errno.h>
#include <string.h>

#include "lib/kube/decode/decoder.h"
#include "lib/base/intern.h"

#define NAME_LABEL "kubernetes.io/metadata.name"
#define NAME_MAX_LENGTH 253

union any_object {
	struct kube_object meta;
	struct kube_node node;
	struct kube_pod pod;
	struct kube_service service;
	struct kube_slice slice;
	struct kube_policy policy;
	struct kube_lease lease;
	struct kube_service_cidr service_cidr;
};

static void (*const decoders[KUBE_KIND_COUNT])(struct decoder *, struct kube_object *) = {
	[KUBE_NODE] = decode_node,	 [KUBE_POD] = decode_pod,
	[KUBE_SERVICE] = decode_service, [KUBE_SLICE] = decode_slice,
	[KUBE_POLICY] = decode_policy,	 [KUBE_CLUSTER_POLICY] = decode_cluster_policy,
	[KUBE_LEASE] = decode_lease,	 [KUBE_SERVICE_CIDR] = decode_service_cidr,
};

uint64_t kube_parse_version(const char *text)
{
	return text[strspn(text, "0123456789")] ? 0 : strtoull(text, NULL, 10);
}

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
	static const char *const wanted[] = {
		"kubernetes.io/ingress-bandwidth",
		"kubernetes.io/egress-bandwidth",
		"kubernetes.io/config.mirror",
		"service.kubernetes.io/topology-mode",
		"service.kubernetes.io/topology-aware-hints",
	};
	const char *key = value->string;
	bool keep = strncmp(key, "weft.io/", strlen("weft.io/")) == 0 || strstr(key, ".weft.io/");

	for (size_t i = 0; i < ARRAY_SIZE(wanted) && !keep; i++)
		keep = strcmp(key, wanted[i]) == 0;
	return keep && read_label(d, value, item);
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

static int64_t read_time(struct decoder *d, const cJSON *mapping, const char *key)
{
	struct tm time = {};

	return strptime(decode_text(d, mapping, key), "%Y-%m-%dT%H:%M:%S", &time) ? timegm(&time)
										  : 0;
}

static const char *read_name(struct decoder *d, const cJSON *metadata, const char *key,
			     const char *fallback)
{
	const char *name = decode_text(d, metadata, key);

	name = *name ? name : fallback;
	if (!*name)
		decode_fail(d, metadata, "\"%s\" is missing", key);
	else if (strlen(name) > NAME_MAX_LENGTH || strpbrk(name, "/% \t\r\n"))
		decode_fail(d, decode_member(d, metadata, key), "\"%.60s\" is not a valid name",
			    name);
	return decode_intern(d, name);
}

static void read_metadata(struct decoder *d, struct kube_object *meta)
{
	const cJSON *metadata = decode_mapping(d, d->root, "metadata");

	decode_require(d, d->root, "metadata");
	decode_only(d, metadata,
		    WORDS("name", "namespace", "labels", "annotations", "uid", "generateName",
			  "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp",
			  "deletionGracePeriodSeconds", "ownerReferences", "finalizers",
			  "managedFields", "selfLink"));
	meta->name = read_name(d, metadata, "name", "");
	meta->namespace = kube_kinds[meta->kind].namespaced
				  ? read_name(d, metadata, "namespace", "default")
				  : decode_intern(d, "");
	meta->uid = decode_string(d, metadata, "uid");
	if (!d->from_file)
		meta->version = kube_parse_version(decode_text(d, metadata, "resourceVersion"));
	meta->created_s = read_time(d, metadata, "creationTimestamp");
	meta->deleting = *decode_text(d, metadata, "deletionTimestamp");
	if (meta->kind == KUBE_NAMESPACE)
		meta->labels = read_labels(d, decode_mapping(d, metadata, "labels"),
					   read_other_label, metadata);
	else
		meta->labels = decode_labels(d, metadata, "labels");
	meta->annotations =
		read_labels(d, decode_mapping(d, metadata, "annotations"), read_annotation, NULL);
}

static void auto_decoder_release(struct decoder *d)
{
	while (d->held_count)
		intern_unref(d->held[--d->held_count]);
	free(d->held);
}

static struct kube_object *make_object(struct decoder *d, const union any_object *draft)
{
	size_t size = kube_kinds[draft->meta.kind].size;
	size_t held_size = d->held_count * sizeof(*d->held);
	struct kube_object *object = d->out_of_memory ? NULL : malloc(size + held_size);

	if (!object)
		return NULL;
	memcpy(object, draft, size);
	memcpy((char *)object + size, d->held, held_size);
	object->references = 1;
	object->held_count = d->held_count;
	d->held_count = 0;
	return object;
}

int kube_decode(const struct kube_object **out, enum kube_kind kind, const cJSON *json,
		enum decode_source source, struct parse_error *error)
{
	AUTO(decoder_release)
	struct decoder d = {
		.root = json,
		.from_file = source == DECODE_FILE,
	};
	bool may_fail_closed = !d.from_file && (kind == KUBE_POLICY || kind == KUBE_CLUSTER_POLICY);
	struct kube_object *object;
	union any_object draft;

	memset(&draft, 0, sizeof(draft));
	draft.meta.kind = kind;
	read_metadata(&d, &draft.meta);
	if (d.faults)
		return parse_fail(error, -EINVAL, d.error.line, "%s: %s", kube_kinds[kind].name,
				  d.error.message);
	if (decoders[kind])
		decoders[kind](&d, &draft.meta);
	if (d.faults && !may_fail_closed)
		return parse_fail(error, -EINVAL, d.error.line, "%s %.40s%s%.60s: %s",
				  kube_kinds[kind].name, draft.meta.namespace,
				  *draft.meta.namespace ? "/" : "", draft.meta.name,
				  d.error.message);
	draft.meta.error = decode_intern(&d, d.error.message);

	object = make_object(&d, &draft);
	if (!object)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	*out = object;
	return 0;
}
