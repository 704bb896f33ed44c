#include "lib/kube/watch/path.h"

#include <string.h>

#include "lib/base/text.h"

static char *path_of(const struct kube_kind_info *info, const char *api_version,
		     const char *namespace, const char *name)
{
	AUTO(free) char *in = text_url_encode(info->namespaced && namespace ? namespace : "");
	AUTO(free) char *item = text_url_encode(name ?: "");

	if (!in || !item)
		return NULL;
	return text_printf("/api%s/%s%s%s/%s%s%s", strchr(api_version, '/') ? "s" : "", api_version,
			   *in ? "/namespaces/" : "", in, info->resource, *item ? "/" : "", item);
}

char *kube_path(enum kube_kind kind, const char *namespace, const char *name)
{
	return path_of(&kube_kinds[kind], kube_kinds[kind].api_version, namespace, name);
}

char *kube_watched_path(enum kube_kind kind, const char *namespace, bool other_version)
{
	const struct kube_kind_info *info = &kube_kinds[kind];

	return path_of(info, (other_version ? info->other_api_version : NULL) ?: info->api_version,
		       kind == KUBE_LEASE ? namespace : NULL, NULL);
}

const char *kube_watched_labels(enum kube_kind kind)
{
	return kind == KUBE_LEASE ? KUBE_LEASE_LABEL : "";
}
