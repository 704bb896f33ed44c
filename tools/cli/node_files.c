#include "tools/cli/node_files.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "agent/agent.h"
#include "lib/file.h"
#include "lib/json.h"
#include "lib/log.h"

#define PROGRAM_SIZE_MAX (256 << 20)
#define CHANGES_PATH RUN_DIR_DEFAULT "/prepared.json"
#define CHANGES_SIZE_MAX 65536
#define CHANGES_VERSION 1

DEFINE_AUTO(DIR *, closedir)

char *path_join_into(char out[PATH_MAX], const char *folder, const char *name)
{
	if (snprintf(out, PATH_MAX, "%s/%s", folder, name + (name[0] == '/')) >= PATH_MAX)
		out[0] = '\0';
	return out;
}

int install_file(const char *source, const char *folder, const char *name)
{
	const char *target = path_join(folder, name);
	AUTO(free) char *data = NULL;
	AUTO(free) char *old = NULL;
	size_t size, old_size;
	int err = file_read(source, PROGRAM_SIZE_MAX, &data, &size);

	if (err)
		return fail_errno(err, "cannot read %s", source);
	if (!file_read(target, PROGRAM_SIZE_MAX, &old, &old_size) && old_size == size &&
	    !memcmp(old, data, size) && !access(target, X_OK))
		return 0;

	err = file_make_dirs(folder, 0755);
	if (!err)
		err = file_write_atomic(target, data, size, 0755);
	return err ? fail_errno(err, "cannot install %s", target) : 0;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *position)
{
	if (!remove(path) || errno == ENOENT)
		return 0;
	return -fail_errno(-errno, "cannot remove %s", path);
}

int remove_tree(const char *path)
{
	int result = nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);

	if (result >= 0)
		return -result;
	return errno == ENOENT ? 0 : fail_errno(-errno, "cannot remove %s", path);
}

int remove_matching(const char *folder, const char *pattern, const char *keep)
{
	AUTO(closedir) DIR *dir = opendir(folder);
	const struct dirent *entry;
	int err = 0;

	if (!dir)
		return errno == ENOENT ? 0 : fail_errno(-errno, "cannot read %s", folder);
	while (!err && (entry = readdir(dir)))
		if (!fnmatch(pattern, entry->d_name, FNM_PERIOD) &&
		    (!keep || strcmp(entry->d_name, keep) != 0))
			err = remove_tree(path_join(folder, entry->d_name));
	return err;
}

static int changes_new(cJSON **out)
{
	AUTO(cJSON_Delete) cJSON *changes = cJSON_CreateObject();

	if (!cJSON_AddNumberToObject(changes, "version", CHANGES_VERSION) ||
	    !cJSON_AddObjectToObject(changes, "sysctls"))
		return fail(-ENOMEM, "out of memory");
	*out = take(changes);
	return 0;
}

int changes_load(const char *root, cJSON **out)
{
	const char *path = path_join(root, CHANGES_PATH);
	AUTO(cJSON_Delete) cJSON *changes = NULL;
	AUTO(free) char *text = NULL;
	struct parse_error error;
	size_t size;
	int err = file_read(path, CHANGES_SIZE_MAX, &text, &size);

	if (err == -ENOENT)
		return changes_new(out);
	if (err)
		return fail_errno(err, "cannot read %s", path);
	if (json_parse(&changes, text, size, &error))
		return fail(-EINVAL, "%s is damaged: %s", path, error.message);
	if (json_number(changes, "version", 0) != CHANGES_VERSION ||
	    !cJSON_IsObject(json_get(changes, "sysctls")))
		return fail(-EPROTO, "%s is not of version %d: use the release that wrote it", path,
			    CHANGES_VERSION);
	*out = take(changes);
	return 0;
}

int changes_save(const char *root, const cJSON *changes)
{
	const char *path = path_join(root, CHANGES_PATH);
	AUTO(free) char *text = cJSON_Print(changes);
	int err = text ? file_make_dirs(path_join(root, RUN_DIR_DEFAULT), 0700) : -ENOMEM;

	if (!err)
		err = file_write_atomic(path, text, strlen(text), 0600);
	return err ? fail_errno(err, "cannot write %s", path) : 0;
}

int sysctl_read(const char *name, long *out)
{
	int err = file_read_int(path_join("/proc/sys", name), out);

	return err ? fail_errno(err, "cannot read the sysctl %s", name) : 0;
}

int sysctl_write(const char *name, long value)
{
	char text[24];
	int err;

	snprintf(text, sizeof(text), "%ld\n", value);
	err = file_write_in_place(path_join("/proc/sys", name), text);
	return err ? fail_errno(err, "cannot set the sysctl %s", name) : 0;
}
