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

void cilium_check_selector(struct cilium_reader *r, const struct cilium_selector *selector)
{
	/* Pods have these, but Cilium leaves them out of identities unless it is told otherwise. */
	static const char *const unseen[] = {
		"apps.kubernetes.io/pod-index",
		"batch.kubernetes.io/controller-uid",
		"batch.kubernetes.io/job-completion-index",
		"controller-revision-hash",
		"controller-uid",
		"pod-template-generation",
		"pod-template-hash",
		"statefulset.kubernetes.io/pod-name",
		"topology.kubernetes.io/region",
		"topology.kubernetes.io/zone",
	};

	for (size_t i = 0; i < selector->pods.pods.count; i++) {
		for (size_t j = 0; j < ARRAY_SIZE(unseen); j++) {
			if (strcmp(selector->pods.pods.terms[i].key, unseen[j]) == 0)
				cilium_remark(
					r, true,
					"Weft selects by the label %s, which Cilium ignores by default",
					unseen[j]);
		}
	}
	if (selector->names_cluster)
		cilium_remark(
			r, true,
			"Weft does not know this cluster's name, so a selector that names a cluster may deny but never allows");
}
