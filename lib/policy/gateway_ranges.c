#include "lib/policy/gateway_ranges.h"

#include "lib/base/array.h"

#include <errno.h>
#include <string.h>

/* No pod may send from these, whatever the cluster's own ranges are. */
static const struct {
	const char *prefix;
	const char *name;
} reserved[] = {
	{ "0.0.0.0/8", "the unspecified address" },
	{ "127.0.0.0/8", "loopback" },
	{ "168.63.129.16/32", "Azure's wireserver" },
	{ "169.254.0.0/16", "the link-local range" },
	{ "224.0.0.0/4", "multicast" },
	{ "255.255.255.255/32", "broadcast" },
	{ "::/64", "loopback and the IPv4-mapped range" },
	{ "fe80::/10", "the link-local range" },
	{ "ff00::/8", "multicast" },
};

static const struct {
	const char *name;
	cJSON_bool (*has_type)(const cJSON *json);
	const char *type;
	bool required;
} fields[] = {
	{ "namespace", cJSON_IsString, "a string", true },
	{ "podLabels", cJSON_IsObject, "a map of labels", true },
	{ "ranges", cJSON_IsArray, "a list of CIDRs", true },
	{ "routed", cJSON_IsBool, "true or false", false },
};

void gateway_ranges_clear(struct gateway_ranges *ranges)
{
	for (size_t i = 0; i < ranges->count; i++)
		if (ranges->items[i].pod)
			kube_object_unref(&ranges->items[i].pod->meta);
	free(ranges->items);
	*ranges = (struct gateway_ranges){};
}

static bool is_field(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		if (strcmp(name, fields[i].name) == 0)
			return true;
	return false;
}

static int check_entry(const cJSON *entry, struct parse_error *error)
{
	const cJSON *item;

	if (!cJSON_IsObject(entry))
		return parse_fail(error, -EINVAL, 0, "it is %s, not a map", json_type_name(entry));
	cJSON_ArrayForEach(item, entry)
		if (!is_field(item->string))
			return parse_fail(error, -EINVAL, 0, "unknown field \"%.40s\"",
					  item->string);

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		item = json_get(entry, fields[i].name);
		if (item ? !fields[i].has_type(item) : fields[i].required)
			return parse_fail(error, -EINVAL, 0, "%s must be %s", fields[i].name,
					  fields[i].type);
	}
	if (!*json_string(entry, "namespace", "") || !json_get(entry, "podLabels")->child)
		return parse_fail(error, -EINVAL, 0, "namespace and podLabels cannot be empty");
	cJSON_ArrayForEach(item, json_get(entry, "podLabels"))
		if (!cJSON_IsString(item))
			return parse_fail(error, -EINVAL, 0, "the label %.80s is %s, not a string",
					  item->string, json_type_name(item));
	return 0;
}

static int check_prefix(const struct ip_prefix *prefix, const struct gateway_ranges *earlier,
			struct parse_error *error)
{
	struct ip_prefix other;

	for (size_t i = 0; i < ARRAY_SIZE(reserved); i++)
		if (!prefix_parse(reserved[i].prefix, &other) && prefix_overlaps(prefix, &other))
			return parse_fail(error, -EINVAL, 0, "%s overlaps %s", prefix_text(prefix),
					  reserved[i].name);
	for (size_t i = 0; i < earlier->count; i++)
		if (prefix_overlaps(prefix, &earlier->items[i].prefix))
			return parse_fail(error, -EINVAL, 0, "%s overlaps %s", prefix_text(prefix),
					  prefix_text(&earlier->items[i].prefix));
	return 0;
}

static int add_entry(struct gateway_ranges *ranges, const cJSON *entry, struct parse_error *error)
{
	struct gateway_range range = {
		.namespace = json_string(entry, "namespace", ""),
		.pod_labels = json_get(entry, "podLabels"),
		.routed = json_bool(entry, "routed", false),
	};
	const cJSON *item;

	cJSON_ArrayForEach(item, json_get(entry, "ranges")) {
		const char *text = cJSON_GetStringValue(item) ?: json_type_name(item);

		if (prefix_parse(text, &range.prefix))
			return parse_fail(error, -EINVAL, 0, "%.60s is not a CIDR", text);
		if (check_prefix(&range.prefix, ranges, error))
			return -EINVAL;
		if (!array_push(ranges->items, ranges->count, range))
			return parse_fail(error, -ENOMEM, 0, "out of memory");
	}
	return 0;
}

int gateway_ranges_parse(struct gateway_ranges *out, const cJSON *list, struct parse_error *error)
{
	struct gateway_ranges ranges = {};
	struct parse_error cause;
	const cJSON *entry;
	size_t number = 0;

	if (list && !cJSON_IsNull(list) && !cJSON_IsArray(list))
		return parse_fail(error, -EINVAL, 0, "expected a list, not %s",
				  json_type_name(list));
	cJSON_ArrayForEach(entry, list) {
		int err = check_entry(entry, &cause);

		number++;
		if (!err)
			err = add_entry(&ranges, entry, &cause);
		if (err) {
			gateway_ranges_clear(&ranges);
			return parse_fail(error, err, 0, "entry %zu: %.200s", number,
					  cause.message);
		}
	}
	*out = ranges;
	return 0;
}

static bool is_selected(const struct gateway_range *range, const struct kube_pod *pod)
{
	const cJSON *wanted;

	cJSON_ArrayForEach(wanted, range->pod_labels) {
		const char *value = labels_get(&pod->meta.labels, wanted->string);

		if (!value || strcmp(value, wanted->valuestring) != 0)
			return false;
	}
	return kube_pod_holds_addresses(pod) &&
	       !addr_is_unset(&pod->ip[prefix_family(&range->prefix)]);
}

/* The oldest keeps the range, so that it does not move until its pod is told to stop. */
static bool is_preferred(const struct kube_object *a, const struct kube_object *b)
{
	if (a->deleting != b->deleting)
		return b->deleting;
	if (a->created_s != b->created_s)
		return a->created_s < b->created_s;
	return strcmp(a->name, b->name) < 0;
}

bool gateway_ranges_choose(struct gateway_ranges *ranges, const struct store *store)
{
	bool changed = false;

	for (size_t i = 0; i < ranges->count; i++) {
		struct gateway_range *range = &ranges->items[i];
		const struct kube_object *each = store_first_in(store, KUBE_POD, range->namespace);
		const struct kube_object *best = NULL;

		for (; each; each = store_next_in(each))
			if (is_selected(range, kube_as_pod(each)) &&
			    (!best || is_preferred(each, best)))
				best = each;
		if (kube_as_pod(best) == range->pod)
			continue;
		if (range->pod)
			kube_object_unref(&range->pod->meta);
		range->pod = kube_as_pod(kube_object_ref(best));
		changed = true;
	}
	return changed;
}
