/* Apart from manifest.c because only the agent calls it, and Windows has no d_type. */
#include <errno.h>
#include <string.h>

#include "lib/kube/manifest/manifest.h"

static int is_manifest(const struct dirent *entry)
{
	return entry->d_type != DT_DIR && manifest_is_named(entry->d_name);
}

static int compare_names(const struct dirent **a, const struct dirent **b)
{
	return strcmp((*a)->d_name, (*b)->d_name);
}

int manifest_list_folder(const char *path, struct dirent ***out)
{
	int count = scandir(path, out, is_manifest, compare_names);

	return count < 0 ? -errno : count;
}
