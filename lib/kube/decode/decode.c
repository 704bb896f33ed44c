/* The metadata of every kind, and the making of an object. */
#include <errno.h>
#include <string.h>

#include "lib/kube/decode/decoder.h"
#include "lib/base/timestamp.h"
#include "lib/base/intern.h"
#include "lib/kube/objects/egress_policy.h"

#define NAME_MAX_LENGTH 253

union any_object {
	struct kube_object meta;
	struct kube_node node;
	struct kube_pod pod;
	struct kube_service service;
	struct kube_slice slice;
	struct kube_policy policy;
	struct kube_cidr_group cidr_group;
	struct kube_lease lease;
	struct kube_service_cidr service_cidr;
	struct kube_egress_policy egress_policy;
};

static void (*const decoders[KUBE_KIND_COUNT])(struct decoder *, struct kube_object *) = {
	[KUBE_NODE] = decode_node,
	[KUBE_POD] = decode_pod,
	[KUBE_SERVICE] = decode_service,
	[KUBE_SLICE] = decode_slice,
	[KUBE_POLICY] = decode_policy,
	[KUBE_CLUSTER_POLICY] = decode_cluster_policy,
	[KUBE_CILIUM_POLICY] = decode_cilium_policy,
	[KUBE_CILIUM_CLUSTER_POLICY] = decode_cilium_policy,
	[KUBE_CIDR_GROUP] = decode_cidr_group,
	[KUBE_LEASE] = decode_lease,
	[KUBE_SERVICE_CIDR] = decode_service_cidr,
	[KUBE_EGRESS_POLICY] = decode_egress_policy,
};

uint64_t kube_parse_version(const char *text)
{
	return text[strspn(text, "0123456789")] ? 0 : strtoull(text, NULL, 10);
}

static int64_t read_time(struct decoder *d, const cJSON *mapping, const char *key)
{
	int64_t seconds;

	return timestamp_parse(decode_text(d, mapping, key), &seconds, NULL) ? 0 : seconds;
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

static const char *own_node;

void kube_decode_for_node(const char *node)
{
	own_node = node;
}

static const char *read_uid(struct decoder *d, const cJSON *metadata, enum kube_kind kind)
{
	const char *node = kind == KUBE_POD ? json_string(d->root, "spec.nodeName", "") : "";
	const char *uid = decode_text(d, metadata, "uid");
	bool is_remote = own_node && *node && strcmp(node, own_node) != 0;

	return decode_intern(d, *uid && is_remote ? "remote" : uid);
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
	meta->uid = read_uid(d, metadata, meta->kind);
	if (!d->from_file)
		meta->version = kube_parse_version(decode_text(d, metadata, "resourceVersion"));
	meta->created_s = read_time(d, metadata, "creationTimestamp");
	meta->deleting = *decode_text(d, metadata, "deletionTimestamp");
	meta->labels = meta->kind == KUBE_NAMESPACE ? decode_namespace_labels(d, metadata)
						    : decode_labels(d, metadata, "labels");
	meta->annotations = decode_annotations(d, metadata);
}

static void auto_decoder_release(struct decoder *d)
{
	while (d->held_count)
		intern_unref(d->held[--d->held_count]);
	free(d->held);
}

static struct kube_object *make_object(struct decoder *d, const union any_object *draft)
{
	struct kube_object *object =
		d->out_of_memory ? NULL : kube_object_new(&draft->meta, d->held, d->held_count);

	if (object)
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
	bool may_fail_closed = !d.from_file && KUBE_BIT(kind) & KUBE_POLICY_KINDS;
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
