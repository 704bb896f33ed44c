/* Gathers what a user should know about a Cilium policy, while it is being read. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/cilium.h"

void cilium_remark(struct cilium_reader *r, bool differs, const char *format, ...)
{
	char text[REMARK_SIZE];
	int used = snprintf(text, sizeof(text), "%s: ", r->place);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text + used, sizeof(text) - used, format, arguments);
	va_end(arguments);
	for (size_t i = 0; i < r->remark_count; i++) {
		if (strcmp(r->remarks[i].text, text) == 0)
			return;
	}
	/* Mere notes must leave room for differences. */
	if (r->remark_count >= (differs ? REMARKS_MAX : REMARKS_MAX / 2))
		return;
	memcpy(r->remarks[r->remark_count].text, text, sizeof(text));
	r->remarks[r->remark_count++].differs = differs;
}

/* Pods may have these labels, but Cilium leaves them out of identities unless told otherwise. */
static bool is_unseen(const char *key)
{
	static const char *const prefixes[] = {
		"annotation",
		"apps.kubernetes.io/pod-index",
		"batch.kubernetes.io/controller-uid",
		"batch.kubernetes.io/job-completion-index",
		"controller-revision-hash",
		"controller-uid",
		"etcd_node",
		"io.kubernetes",
		"k8s.io",
		"kubernetes.io",
		"pod-template-generation",
		"pod-template-hash",
		"statefulset.kubernetes.io/pod-name",
		"topology.kubernetes.io",
	};

	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++) {
		if (strncmp(key, prefixes[i], strlen(prefixes[i])) == 0)
			return true;
	}
	return strstr(key, "beta.kubernetes.io");
}

void cilium_check_selector(struct cilium_reader *r, const struct cilium_selector *selector)
{
	for (size_t i = 0; i < selector->pods.pods.count; i++) {
		const char *key = selector->pods.pods.terms[i].key;

		if (is_unseen(key))
			cilium_remark(
				r, true,
				"Weft selects by the label %s, which Cilium ignores by default",
				key);
	}
	if (selector->names_cluster)
		cilium_remark(
			r, true,
			"Weft does not know this cluster's name, so a selector that names a cluster may deny but never allows");
}
