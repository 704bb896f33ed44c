/*
 * The pin folder. New maps replace the old ones atomically, even if the agent is killed midway:
 * they are pinned in `next`, weft_node first, and moving weft_node out of there commits them all.
 * `next` itself stays until the handover's filters have gone too.
 */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "agent/datapath/internal.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

#define NEXT "next"
#define NODE_MAP "weft_node"

DEFINE_AUTO(DIR *, closedir)

#define pin_path(datapath, folder, name) \
	pin_path_into((char[PATH_MAX]){ 0 }, datapath, folder, name)

static const char *pin_path_into(char path[PATH_MAX], const struct datapath *datapath,
				 const char *folder, const char *name)
{
	snprintf(path, PATH_MAX, "%s/%s%s%s", datapath->pin_dir, folder, *folder ? "/" : "", name);
	return path;
}

int pin_open(const struct datapath *datapath, const char *name, struct table_state *out)
{
	const char *path = pin_path(datapath, "", name);
	AUTO(close) int fd = bpf_obj_get(path);
	struct bpf_map_info info = {};
	uint32_t size = sizeof(info);

	*out = (struct table_state){ .fd = -1 };
	if (fd == -ENOENT)
		return 0;
	if (fd < 0 || bpf_obj_get_info_by_fd(fd, &info, &size))
		return fail_errno(-errno, "cannot open %s", path);
	*out = (struct table_state){
		.fd = take_fd(&fd),
		.type = info.type,
		.key_size = info.key_size,
		.value_size = info.value_size,
		.capacity = info.max_entries,
		.is_trie = info.type == BPF_MAP_TYPE_LPM_TRIE,
	};
	return 0;
}

int pin_remove(const struct datapath *datapath, const char *name)
{
	return unlink(pin_path(datapath, "", name)) && errno != ENOENT ? -errno : 0;
}

int pins_read_node(const struct datapath *datapath, struct node_state *out)
{
	AUTO(pin_close) struct table_state pin;
	int error = pin_open(datapath, NODE_MAP, &pin);
	uint32_t zero = 0;

	*out = (struct node_state){};
	if (error || pin.fd < 0)
		return error;
	if (pin.value_size != sizeof(*out) || bpf_map_lookup_elem(pin.fd, &zero, out))
		return fail(-EPROTO, "%s/" NODE_MAP " is not a map that this release can read",
			    datapath->pin_dir);
	if (out->version > MAPS_VERSION)
		return fail(-EPROTO,
			    "the maps in %s have format %u and this release reads up to %u: "
			    "run the release that made them, or reboot the node",
			    datapath->pin_dir, out->version, MAPS_VERSION);
	/* The first release set the version only after it had pinned the map. */
	if (!out->version)
		out->version = 1;
	return 0;
}

/* Calls `act` for each map that is pinned in a folder, except weft_node. */
static int each_pin(const struct datapath *datapath, const char *folder,
		    int (*act)(const struct datapath *datapath, const char *name))
{
	AUTO(closedir) DIR *dir = opendir(pin_path(datapath, folder, ""));
	const struct dirent *entry;
	int error = 0;

	if (!dir)
		return -errno;
	while (!error && (entry = readdir(dir)))
		if (strncmp(entry->d_name, MAP_PREFIX, strlen(MAP_PREFIX)) == 0 &&
		    strcmp(entry->d_name, NODE_MAP) != 0)
			error = act(datapath, entry->d_name);
	return error;
}

static int discard_pin(const struct datapath *datapath, const char *name)
{
	return unlink(pin_path(datapath, NEXT, name)) && errno != ENOENT ? -errno : 0;
}

static int promote_pin(const struct datapath *datapath, const char *name)
{
	const char *path = pin_path(datapath, "", name);

	if (strcmp(name, table_map_name(TABLE_CONNS)) == 0 &&
	    rename(path, pin_path(datapath, "", OLD_CONNS_PIN)) && errno != ENOENT)
		return -errno;
	return rename(pin_path(datapath, NEXT, name), path) ? -errno : 0;
}

static int remove_if_obsolete(const struct datapath *datapath, const char *name)
{
	if (strcmp(name, OLD_CONNS_PIN) == 0 ||
	    bpf_object__find_map_by_name(datapath->object, name))
		return 0;
	return pin_remove(datapath, name);
}

/* Lets the programs of a killed agent take over, as they were about to. */
static int activate_pinned_node(const struct datapath *datapath)
{
	AUTO(pin_close) struct table_state pin = { .fd = -1 };
	struct node_state node;
	int error = pins_read_node(datapath, &node);
	uint32_t zero = 0;

	if (error || node.version < 2 || node.handover != HANDOVER_STANDBY)
		return error;
	node.handover = HANDOVER_EXCLUSIVE;
	error = pin_open(datapath, NODE_MAP, &pin);
	return error ? error : bpf_map_update_elem(pin.fd, &zero, &node, BPF_ANY);
}

int pins_recover(const struct datapath *datapath)
{
	int error = file_make_dirs(datapath->pin_dir, 0700);

	if (error)
		return fail_errno(error, "cannot create %s, which must be on a mounted bpffs",
				  datapath->pin_dir);
	if (access(pin_path(datapath, "", NEXT), F_OK))
		return 0;
	if (access(pin_path(datapath, NEXT, NODE_MAP), F_OK) == 0) {
		error = each_pin(datapath, NEXT, discard_pin);
		if (!error)
			error = discard_pin(datapath, NODE_MAP);
	} else {
		error = activate_pinned_node(datapath);
		if (!error)
			error = pins_promote(datapath);
	}
	if (error)
		return fail_errno(error, "cannot take up the interrupted handover in %s/" NEXT,
				  datapath->pin_dir);
	return 1;
}

int pins_begin(const struct datapath *datapath)
{
	return mkdir(pin_path(datapath, "", NEXT), 0700) && errno != EEXIST ? -errno : 0;
}

static uint32_t map_id(int fd)
{
	struct bpf_map_info info = {};
	uint32_t size = sizeof(info);

	return bpf_obj_get_info_by_fd(fd, &info, &size) ? 0 : info.id;
}

int pins_commit(const struct datapath *datapath)
{
	const char *node_path = pin_path(datapath, NEXT, NODE_MAP);
	int error = bpf_obj_pin(object_map_fd(datapath, NODE_MAP), node_path);
	struct bpf_map *map;

	bpf_object__for_each_map(map, datapath->object) {
		AUTO(pin_close) struct table_state pin = { .fd = -1 };
		const char *name = bpf_map__name(map);

		if (error || map_role(map) == ROLE_PRIVATE || map_role(map) == ROLE_NODE)
			continue;
		error = pin_open(datapath, name, &pin);
		if (!error && map_id(pin.fd) != map_id(bpf_map__fd(map)))
			error = bpf_obj_pin(bpf_map__fd(map), pin_path(datapath, NEXT, name));
	}
	if (error)
		return error;
	return rename(node_path, pin_path(datapath, "", NODE_MAP)) ? -errno : 0;
}

int pins_promote(const struct datapath *datapath)
{
	return each_pin(datapath, NEXT, promote_pin);
}

int pins_finish(const struct datapath *datapath)
{
	int error = each_pin(datapath, "", remove_if_obsolete);

	if (error)
		return error;
	return rmdir(pin_path(datapath, "", NEXT)) ? -errno : 0;
}
