/*
 * A second socket, for the pods through which readers use kubectl weft. It has only routes that
 * change nothing and show no packet. Its directory is open to all, but lies within runDir, which
 * only root can enter: a pod gets at it by a mount.
 */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "agent/core/agent.h"
#include "agent/core/api.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

static const char *const paths[] = { "/v1/flows", "/v1/status", "/v1/explain", "/v1/fqdn" };

static struct api *readers_api;

static char directory[PATH_MAX], socket_path[PATH_MAX + sizeof(SOCKET_NAME)];

static int make_directory(void)
{
	int error = file_make_dirs(directory, 0755);

	if (error || chmod(directory, 0755))
		return fail_errno(error ?: -errno, "cannot make %s", directory);
	return 0;
}

static int admit_readers(void)
{
	if (chmod(socket_path, 0666))
		return fail_errno(-errno, "cannot open %s to readers", socket_path);
	return 0;
}

static int readonly_open(struct agent *agent)
{
	int error;

	snprintf(directory, sizeof(directory), "%s/reader", agent->run_dir);
	snprintf(socket_path, sizeof(socket_path), "%s/" SOCKET_NAME, directory);
	error = make_directory();
	if (!error)
		error = api_open(&readers_api, agent->base, socket_path);
	if (error)
		return error;
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		error = api_share(readers_api, agent->api, API_GET, paths[i]);
		if (error && error != -ENOENT)
			return fail_errno(error, "cannot offer %s to readers", paths[i]);
	}
	return admit_readers();
}

static void readonly_repair_files(struct agent *agent)
{
	if (!make_directory() && api_repair(readers_api) > 0)
		admit_readers();
}

static void readonly_close(struct agent *agent)
{
	api_close(take(readers_api));
}

const struct module readonly_module = {
	.name = "readonly",
	.open = readonly_open,
	.repair_files = readonly_repair_files,
	.close = readonly_close,
};
