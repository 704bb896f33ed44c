/*
 * Loading the embedded object. Programs are loaded afresh by every agent. Maps are pinned, and
 * taken over with their contents.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "lib/file.h"
#include "lib/log.h"
#include "weft.skel.h"

/* The end of a verifier's log says what it refused. */
#define VERIFIER_TAIL 1200

/* libbpf warns of things that callers expect, such as an existing qdisc. */
static bool loading;

static PRINTF(2, 0) int print_libbpf(enum libbpf_print_level level, const char *format,
				     va_list arguments)
{
	AUTO(free) char *text = NULL;
	int length;

	if (level != LIBBPF_WARN)
		return 0;
	length = vasprintf(&text, format, arguments);
	if (length < 0) {
		text = NULL;
		return 0;
	}
	if (length && text[length - 1] == '\n')
		text[--length] = '\0';
	log_write(loading ? LOG_LEVEL_WARN : LOG_LEVEL_DEBUG, "%s",
		  length > VERIFIER_TAIL ? text + length - VERIFIER_TAIL : text);
	return 0;
}

int object_open(struct bpf_object **out)
{
	LIBBPF_OPTS(bpf_object_open_opts, options, .object_name = "weft_");
	struct bpf_object *object;
	const void *bytes;
	size_t size;

	libbpf_set_print(print_libbpf);
	bytes = weft_bpf__elf_bytes(&size);
	object = bpf_object__open_mem(bytes, size, &options);
	if (!object)
		return fail_errno(-errno, "cannot open the embedded BPF object");
	*out = object;
	return 0;
}

int object_map_fd(const struct datapath *datapath, const char *name)
{
	return bpf_object__find_map_fd_by_name(datapath->object, name);
}

int object_program_fd(const struct datapath *datapath, const char *name)
{
	const struct bpf_program *program =
		bpf_object__find_program_by_name(datapath->object, name);

	for (size_t point = 0; point < ATTACH_POINT_COUNT; point++)
		for (size_t i = 0; i < PIPELINE_DIRECTIONS; i++)
			if (datapath->pipeline_fds[point][i] >= 0 &&
			    strcmp(name, pipeline_names[point][i]) == 0)
				return datapath->pipeline_fds[point][i];
	return program ? bpf_program__fd(program) : -ENOENT;
}

static const char *pin_path(char path[PATH_MAX], const struct datapath *datapath, const char *name,
			    const char *suffix)
{
	snprintf(path, PATH_MAX, "%s/%s%s", datapath->pin_dir, name, suffix);
	return path;
}

/* The scratch map's layout is the programs' own, and constants belong to one build. */
static bool map_is_kept(const struct bpf_map *map)
{
	return !bpf_map__is_internal(map) && strcmp(bpf_map__name(map), "weft_scratch") != 0;
}

static int check_version(const struct datapath *datapath)
{
	char path[PATH_MAX];
	AUTO(close) int fd = bpf_obj_get(pin_path(path, datapath, "weft_node", ""));
	struct bpf_map_info info = {};
	uint32_t size = sizeof(info), zero = 0;
	struct node_state node;

	if (fd == -ENOENT)
		return 0;
	if (fd < 0)
		return fail_errno(fd, "cannot open %s", path);
	if (bpf_obj_get_info_by_fd(fd, &info, &size) || info.value_size != sizeof(node) ||
	    bpf_map_lookup_elem(fd, &zero, &node))
		return fail(-EPROTO, "%s is not a map that this release can read", path);
	if (node.version && node.version != MAPS_VERSION)
		return fail(-EPROTO,
			    "the maps in %s have format %u and this release reads %u: "
			    "run the release that made them, or reboot the node",
			    datapath->pin_dir, node.version, MAPS_VERSION);
	return 0;
}

static int count_entry(const void *key, const void *value, void *context)
{
	++*(uint32_t *)context;
	return 0;
}

static int copy_entry(const void *key, const void *value, void *context)
{
	return bpf_map_update_elem(*(int *)context, key, value, BPF_ANY);
}

/* Copying the connection table would race with traffic. */
static bool can_resize(const struct bpf_map *map, const struct table_state *pinned)
{
	uint32_t count = 0;

	if (strcmp(bpf_map__name(map), table_map_name(TABLE_CONNS)) != 0 &&
	    !map_each(pinned, count_entry, &count) && count <= bpf_map__max_entries(map))
		return true;
	log_warn("%s keeps room for %u entries instead of %u until the node restarts",
		 bpf_map__name(map), pinned->capacity, bpf_map__max_entries(map));
	return false;
}

/* Sets pinned->fd, to -1 if there is no such pin. */
static int open_pinned(const struct datapath *datapath, const struct bpf_map *map,
		       struct table_state *pinned)
{
	char path[PATH_MAX];
	AUTO(close) int fd = bpf_obj_get(pin_path(path, datapath, bpf_map__name(map), ""));
	struct bpf_map_info info = {};
	uint32_t size = sizeof(info);

	pinned->fd = -1;
	if (fd == -ENOENT)
		return 0;
	if (fd < 0 || bpf_obj_get_info_by_fd(fd, &info, &size))
		return fail_errno(-errno, "cannot open %s", path);
	if (info.type != bpf_map__type(map) || info.key_size != bpf_map__key_size(map) ||
	    info.value_size != bpf_map__value_size(map))
		return fail(-EPROTO, "%s has another layout than this release's", path);
	*pinned = (struct table_state){
		.fd = take_fd(&fd),
		.key_size = info.key_size,
		.value_size = info.value_size,
		.capacity = info.max_entries,
		.is_trie = info.type == BPF_MAP_TYPE_LPM_TRIE,
	};
	return 0;
}

/* Uses the pinned map, unless one of another size is to be filled from it after loading. */
static int adopt_map(const struct datapath *datapath, struct bpf_map *map)
{
	struct table_state pinned;
	int error = open_pinned(datapath, map, &pinned);
	AUTO(close) int fd = pinned.fd;

	if (error || fd < 0)
		return error;
	if (pinned.capacity != bpf_map__max_entries(map) && can_resize(map, &pinned))
		return 0;
	error = bpf_map__reuse_fd(map, fd);
	return error ? fail_errno(error, "cannot take over %s", bpf_map__name(map)) : 0;
}

/* A pin is replaced by rename, so that a crash leaves one whole map or the other. */
static int pin_map(const struct datapath *datapath, const struct bpf_map *map)
{
	char path[PATH_MAX], fresh[PATH_MAX];
	int map_fd = bpf_map__fd(map);
	struct table_state pinned;
	int error = open_pinned(datapath, map, &pinned);
	AUTO(close) int fd = pinned.fd;

	if (error || (fd >= 0 && pinned.capacity == bpf_map__max_entries(map)))
		return error;
	error = fd >= 0 ? map_each(&pinned, copy_entry, &map_fd) : 0;
	if (error)
		return fail_errno(error, "cannot resize %s", bpf_map__name(map));
	unlink(pin_path(fresh, datapath, bpf_map__name(map), "_new"));
	if (bpf_obj_pin(map_fd, fresh) ||
	    rename(fresh, pin_path(path, datapath, bpf_map__name(map), "")))
		return fail_errno(-errno, "cannot pin %s in %s, which must be on a mounted bpffs",
				  bpf_map__name(map), datapath->pin_dir);
	return 0;
}

static int each_kept_map(const struct datapath *datapath, bool loaded)
{
	struct bpf_map *map;

	if (!datapath->pin_dir)
		return 0;
	bpf_object__for_each_map(map, datapath->object) {
		int error;

		if (!map_is_kept(map))
			continue;
		error = loaded ? pin_map(datapath, map) : adopt_map(datapath, map);
		if (error)
			return error;
	}
	return 0;
}

static int prepare_pins(const struct datapath *datapath)
{
	int error = file_make_dirs(datapath->pin_dir, 0700);

	if (error)
		return fail_errno(error, "cannot create %s, which must be on a mounted bpffs",
				  datapath->pin_dir);
	return check_version(datapath) ?: each_kept_map(datapath, false);
}

int object_load(struct datapath *datapath, const struct datapath_options *options)
{
	int error = object_open(&datapath->object);

	for (enum table table = 0; !error && table < TABLE_COUNT; table++)
		if (options->capacity[table])
			error = bpf_map__set_max_entries(
				bpf_object__find_map_by_name(datapath->object,
							     table_map_name(table)),
				options->capacity[table]);
	if (!error && datapath->pin_dir)
		error = prepare_pins(datapath);
	if (error)
		return error;

	if (options->two_threads)
		pipelines_defer(datapath);
	loading = true;
	error = bpf_object__load(datapath->object);
	if (!error && options->two_threads)
		error = pipelines_load(datapath);
	loading = false;
	if (error)
		return fail_errno(error, "cannot load the BPF programs, which need Linux 5.15 or "
					 "later and CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN");
	return each_kept_map(datapath, true);
}
