#include "tools/node/plugin.h"

#include <errno.h>
#include <glob.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/log.h"
#include "tools/node/files.h"
#include "tools/node/program.h"

typedef int file_action(const char *source, char *target, uint64_t *stamp);

/* The libraries go first. Older ones stay, since a plugin that is starting may still need them. */
static int each_file(const char *target, file_action *act, uint64_t *stamp)
{
	char folder[PATH_MAX] = "";
	int err = program_folder(folder);
	const char *installed = path_join(folder, "../lib/weft");
	const char *source = access(path_join(folder, NODE_PLUGIN), F_OK) ? installed : folder;
	glob_t found = {};

	if (!err && (glob(path_join(source, NODE_PLUGIN_LIBS "/*"), 0, NULL, &found) ||
		     glob(path_join(source, NODE_PLUGIN), GLOB_APPEND, NULL, &found)))
		err = fail(-ENOENT, "%s lacks " NODE_PLUGIN " or " NODE_PLUGIN_LIBS, source);
	for (size_t i = 0; !err && i < found.gl_pathc; i++)
		err = act(found.gl_pathv[i], path_join(target, found.gl_pathv[i] + strlen(source)),
			  stamp);
	globfree(&found);
	return err;
}

/* Any write, rename or change of mode moves a file's ctime. */
static int add_to_stamp(const char *source, char *target, uint64_t *stamp)
{
	struct stat info = {};

	(void)stat(target, &info);
	*stamp += 1 + info.st_ino + (uint64_t)info.st_ctim.tv_sec * 1000000000 +
		  (uint64_t)info.st_ctim.tv_nsec;
	return 0;
}

static int install(const char *source, char *target, uint64_t *stamp)
{
	return install_file(source, dirname(target), strrchr(source, '/') + 1);
}

int plugin_install(const char *target)
{
	return each_file(target, install, NULL);
}

int plugin_keep_installed(const char *target, uint64_t *stamp)
{
	uint64_t found = 0, left = 0;
	int err = each_file(target, add_to_stamp, &found);

	if (err || found == *stamp)
		return err;
	err = plugin_install(target);
	if (!err)
		err = each_file(target, add_to_stamp, &left);
	if (err)
		return err;
	if (*stamp && left != found)
		log_warn("repaired the plugin in %s, which something else had changed or removed",
			 target);
	*stamp = left;
	return 0;
}
