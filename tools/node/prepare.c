/*
 * weft prepare-node: the steps that need more privilege than the agent has. Each is idempotent,
 * and is recorded before it is taken, so that `weft uninstall` can undo it.
 */
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/vfs.h>
#include <zlib.h>

#include "lib/base/file.h"
#include "lib/linux/node_record.h"
#include "tools/cli/core/cli.h"
#include "tools/node/files.h"
#include "tools/node/plugin.h"
#include "tools/node/program.h"

#define BUNDLE_FILES_MAX 128
#define LISTING_SIZE 16384
#define LIBRARY_SIZE_MAX (256 << 20)

static int mount_bpffs(const char *root, cJSON *changes)
{
	const char *path = path_join(root, NODE_BPFFS);
	struct statfs info;
	int err;

	if (statfs(path, &info))
		return fail_errno(-errno, "%s, which a kernel with BPF has", path);
	if (info.f_type == BPF_FS_MAGIC)
		return 0;

	if (!json_get(changes, "mountedBpffs") && !cJSON_AddTrueToObject(changes, "mountedBpffs"))
		return fail(-ENOMEM, "out of memory");
	err = node_record_save(path_join(root, RUN_DIR_DEFAULT), changes);
	if (!err && mount("bpf", path, "bpf", MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=700"))
		return fail_errno(-errno, "cannot mount the BPF file system on %s", path);
	return err;
}

/* Only the first value is recorded, since that is the one to restore. */
static int remember_sysctl(cJSON *changes, const char *name)
{
	cJSON *sysctls = cJSON_GetObjectItemCaseSensitive(changes, "sysctls");
	long value;
	int err = sysctl_read(name, &value);

	if (err || cJSON_GetObjectItemCaseSensitive(sysctls, name))
		return err;
	if (!cJSON_AddNumberToObject(sysctls, name, (double)value))
		return fail(-ENOMEM, "out of memory");
	return 0;
}

/* The kernel rewrites the sysctl named by side_effect, if any, along with this one. */
static int enable_sysctl(const char *root, cJSON *changes, const char *name,
			 const char *side_effect)
{
	long value;
	int err = sysctl_read(name, &value);

	if (err || value)
		return err;
	err = remember_sysctl(changes, name);
	if (!err && side_effect)
		err = remember_sysctl(changes, side_effect);
	if (!err)
		err = node_record_save(path_join(root, RUN_DIR_DEFAULT), changes);
	return err ? err : sysctl_write(name, 1);
}

static int install_plugin(const struct cli *cli, const char *root)
{
	const char *target = path_join(root, NODE_PLUGIN_DIR);

	if (cli_flag(cli, "keep-plugin") && !access(path_join(target, NODE_PLUGIN), X_OK))
		return 0;
	return plugin_install(target);
}

/*
 * The CLI as a node gets it: weft, weftd for `weft doctor --preflight`, and their libraries and
 * dynamic loader, of which the node has other versions or none.
 */
struct bundle {
	const char *paths[BUNDLE_FILES_MAX];
	size_t count;
	const char *loader; /* its file name */
};

static int bundle_add(struct bundle *bundle, const char *path)
{
	for (size_t i = 0; i < bundle->count; i++)
		if (strcmp(bundle->paths[i], path) == 0)
			return 0;
	if (bundle->count == ARRAY_SIZE(bundle->paths))
		return fail(-E2BIG, "the CLI has too many libraries");
	bundle->paths[bundle->count++] = path;
	return 0;
}

/*
 * Has the loader list the libraries, as ldd does: "NAME => PATH (ADDRESS)" for each, and
 * "PATH (ADDRESS)" for itself. The bundle's paths point into the listing.
 */
static int bundle_add_program(struct bundle *bundle, char *program, char listing[LISTING_SIZE])
{
	AUTO(free)
	char *search = text_printf("LD_LIBRARY_PATH=%s", getenv("LD_LIBRARY_PATH") ?: "");
	char *const environment[] = { "LD_TRACE_LOADED_OBJECTS=1", search, NULL };
	int err = bundle_add(bundle, program);

	if (program_run((char *[]){ program, "--version", NULL }, environment, listing,
			LISTING_SIZE))
		return fail(-EINVAL, "cannot list the libraries of %s", program);
	while (!err && listing) {
		char *line = strsep(&listing, "\n");
		char *path = strchr(line, '/'), *end = strrchr(line, ' ');

		if (!path || !end)
			continue;
		*end = '\0';
		if (!strstr(line, " => "))
			bundle->loader = strrchr(path, '/') + 1;
		err = bundle_add(bundle, path);
	}
	return err;
}

static int bundle_checksum(const struct bundle *bundle, unsigned long *out)
{
	unsigned long sum = 0;

	for (size_t i = 0; i < bundle->count; i++) {
		AUTO(free) char *data = NULL;
		size_t size;
		int err = file_read(bundle->paths[i], LIBRARY_SIZE_MAX, &data, &size);

		if (err)
			return fail_errno(err, "cannot read %s", bundle->paths[i]);
		sum = crc32_z(sum, (const Bytef *)data, size);
	}
	*out = sum;
	return 0;
}

/* Each build has a folder of its own, and one rename switches the launcher script to it. */
static int install_cli(const char *root, const char *folder)
{
	const char *home = path_join(root, NODE_CLI_DIR);
	char *weftd = path_join(folder, "weftd");
	char listings[2][LISTING_SIZE];
	struct bundle bundle = {};
	char name[32], launcher[PATH_MAX];
	unsigned long sum = 0;
	int err = bundle_add_program(&bundle, SELF, listings[0]);

	if (!err)
		err = bundle_add_program(&bundle, weftd, listings[1]);
	if (err)
		return err;
	if (!bundle.loader)
		return fail(-EINVAL, "cannot find the dynamic loader");
	err = bundle_checksum(&bundle, &sum);
	snprintf(name, sizeof(name), "build-%08lx", sum);
	for (size_t i = 0; !err && i < bundle.count; i++)
		err = install_file(bundle.paths[i], path_join(home, name),
				   i ? strrchr(bundle.paths[i], '/') + 1 : "weft");
	if (err)
		return err;

	snprintf(launcher, sizeof(launcher),
		 "#!/bin/sh\nd=" NODE_CLI_DIR "/%s\nexec $d/%s --library-path $d $d/weft \"$@\"\n",
		 name, bundle.loader);
	err = file_write_atomic(path_join(home, "weft"), launcher, strlen(launcher), 0755);
	if (err)
		return fail_errno(err, "cannot write %s/weft", home);
	return remove_matching(home, "build-*", name);
}

static int prepare_run(struct cli *cli)
{
	const char *root = cli_value(cli, "root") ?: "";
	AUTO(cJSON_Delete) cJSON *changes = NULL;
	char folder[PATH_MAX];
	int err = node_record_load(path_join(root, RUN_DIR_DEFAULT), &changes);

	if (!err)
		err = program_folder(folder);
	if (!err)
		err = mount_bpffs(root, changes);
	if (!err)
		err = enable_sysctl(root, changes, "net/ipv4/ip_forward",
				    "net/ipv4/conf/all/accept_redirects");
	if (!err && cli_flag(cli, "ipv6"))
		err = enable_sysctl(root, changes, "net/ipv6/conf/all/forwarding", NULL);
	if (!err)
		err = install_plugin(cli, root);
	if (!err && !cli_flag(cli, "no-cli"))
		err = install_cli(root, folder);
	if (!err)
		cli_print_line("The node is prepared for Weft %s.", WEFT_VERSION);
	return err;
}

static const struct cli_option options[] = {
	{ "root", 0, "DIR", "Where the node's /opt, /run and /sys/fs are mounted" },
	{ "ipv6", 0, NULL, "Turn on IPv6 forwarding too" },
	{ "keep-plugin", 0, NULL, "Leave an installed plugin for weft keep-plugin to replace" },
	{ "no-cli", 0, NULL, "Do not install " NODE_CLI_DIR "/weft" },
	{},
};

const struct command prepare_command = {
	.name = "prepare-node",
	.summary = "Mount bpffs, turn on forwarding and install the CNI plugin",
	.options = options,
	.run = prepare_run,
};
