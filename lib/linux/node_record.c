#include "lib/linux/node_record.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "weft/maps.h"

#define RECORD_NAME "prepared.json"
#define RECORD_SIZE_MAX 65536
#define VERSION_FIRST 1
#define VERSION_WITH_FORMAT 2

static const char *path_in(char out[PATH_MAX], const char *run_dir, const char *name)
{
	if (snprintf(out, PATH_MAX, "%s/%s", run_dir, name) >= PATH_MAX)
		out[0] = '\0';
	return out;
}

bool file_is_at(int fd, const char *path)
{
	struct stat held, named;

	return !fstat(fd, &held) && !stat(path, &named) && held.st_dev == named.st_dev &&
	       held.st_ino == named.st_ino;
}

static double maps_format(const cJSON *record)
{
	return json_number(record, "mapsFormat", 1);
}

static int record_new(cJSON **out)
{
	AUTO(cJSON_Delete) cJSON *record = cJSON_CreateObject();

	if (!cJSON_AddNumberToObject(record, "version", VERSION_FIRST) ||
	    !cJSON_AddObjectToObject(record, "sysctls"))
		return fail(-ENOMEM, "out of memory");
	*out = take(record);
	return 0;
}

static int record_check(const cJSON *record, const char *path)
{
	double version = json_number(record, "version", 0);

	if (maps_format(record) > MAPS_VERSION)
		return fail(-EPROTO,
			    "this node's maps have format %.0f, and Weft " WEFT_VERSION
			    " reads only up to %d: the later release's CHANGELOG.md says how to "
			    "roll back",
			    maps_format(record), MAPS_VERSION);
	if (version > VERSION_WITH_FORMAT)
		return fail(-EPROTO, "%s is of version %.0f: use the release that wrote it", path,
			    version);
	if (version < VERSION_FIRST || !cJSON_IsObject(json_get(record, "sysctls")))
		return fail(-EINVAL, "%s is damaged: it lacks its version or its sysctls", path);
	return 0;
}

int node_record_load(const char *run_dir, cJSON **out)
{
	AUTO(cJSON_Delete) cJSON *record = NULL;
	AUTO(free) char *text = NULL;
	struct parse_error error;
	char path[PATH_MAX];
	size_t size;
	int err = file_read(path_in(path, run_dir, RECORD_NAME), RECORD_SIZE_MAX, &text, &size);

	if (err == -ENOENT)
		return record_new(out);
	if (err)
		return fail_errno(err, "cannot read %s", path);
	if (json_parse(&record, text, size, &error))
		return fail(-EINVAL, "%s is damaged: %s", path, error.message);
	err = record_check(record, path);
	if (!err)
		*out = take(record);
	return err;
}

int node_record_save(const char *run_dir, const cJSON *record)
{
	AUTO(free) char *text = cJSON_Print(record);
	int err = text ? file_make_dirs(run_dir, 0700) : -ENOMEM;
	char path[PATH_MAX];

	path_in(path, run_dir, RECORD_NAME);
	if (!err)
		err = file_write_atomic(path, text, strlen(text), 0600);
	return err ? fail_errno(err, "cannot write %s", path) : 0;
}

static bool set_number(cJSON *record, const char *key, unsigned int value)
{
	cJSON_DeleteItemFromObjectCaseSensitive(record, key);
	return cJSON_AddNumberToObject(record, key, value);
}

/*
 * A container that restarts skips its pod's `weft prepare-node`, and a supervisor of format 1 reads
 * no record. So its lock file is replaced by a symlink to the folder, which cannot be opened for
 * writing. That supervisor then exits instead of taking over the node.
 */
static int block_format_1_supervisors(const char *run_dir)
{
	char path[PATH_MAX], draft[PATH_MAX];

	path_in(path, run_dir, SUPERVISORS_LOCK_FORMAT_1);
	unlink(path_in(draft, run_dir, "." SUPERVISORS_LOCK_FORMAT_1 ".tmp"));
	if (symlink(".", draft) || rename(draft, path))
		return fail_errno(-errno, "cannot replace %s", path);
	return 0;
}

int node_record_restore(const char *run_dir, const cJSON *record)
{
	char path[PATH_MAX];
	struct stat lock;
	int err = 0;

	if (access(path_in(path, run_dir, RECORD_NAME), F_OK))
		err = node_record_save(run_dir, record);
	if (err || maps_format(record) == 1)
		return err;
	if (lstat(path_in(path, run_dir, SUPERVISORS_LOCK_FORMAT_1), &lock) ||
	    !S_ISLNK(lock.st_mode))
		return block_format_1_supervisors(run_dir);
	return 0;
}

int node_record_require_format(const char *run_dir, unsigned int format)
{
	AUTO(cJSON_Delete) cJSON *record = NULL;
	int err;

	if (format == 1)
		return 0;
	err = block_format_1_supervisors(run_dir);
	if (!err)
		err = node_record_load(run_dir, &record);
	if (err || maps_format(record) >= format)
		return err;
	if (!set_number(record, "version", VERSION_WITH_FORMAT) ||
	    !set_number(record, "mapsFormat", format))
		return fail(-ENOMEM, "out of memory");
	return node_record_save(run_dir, record);
}
